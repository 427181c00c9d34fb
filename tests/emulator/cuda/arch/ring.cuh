// Stands in for the header of this name in cc.

#pragma once

#include "cuda/arch/intrinsics.cuh"

namespace jaxdnn::cuda {

constexpr int kFirstOnwardSlot = 14, kHeaderBytes = 1024;

inline uint32_t SharedAddress() { return 0; }

// It serves only for the warps that remain once the others are done.
inline void SyncWarps(int, int) { __syncthreads(); }

template <int kFrom, int kTo>
void ChangeRegisters() {}

struct Barrier {
  int expected, arrived, bytes, parity;

  void Arrive(int more_bytes) {
    bytes += more_bytes;
    emulator::has_progressed = true;
    if (++arrived < expected) return;
    emulator::Require(bytes == 0, "TMA brought other bytes than were expected");
    arrived = 0, parity ^= 1;
  }

  void Await(int lap) const {
    while (parity == lap) emulator::Wait(emulator::Thread::kPolling);
    emulator::has_progressed = true;
  }
};

class Ring {
 public:
  static inline Barrier filled[16], freed[16];

  static void SetUp(int consumer_warps, int producers = 1, int onward_warps = 0) {
    for (int i = 0; threadIdx.x == 0 && i < 16; ++i) {
      filled[i] = {producers}, freed[i] = {consumer_warps};
      if (onward_warps && i >= kFirstOnwardSlot) filled[i] = freed[i], freed[i] = {onward_warps};
    }
    __syncthreads();
  }

  Ring(int first, int end) : first_(first), end_(end), slot_(first) {}

  int Reserve() {
    freed[slot_].Await(lap_ ^ 1);
    return Advance();
  }

  static void ExpectCopies(int) {
    EndCopyBatch();
    AwaitCopies<0>();
  }

  template <bool kByTma>
  static void Fill(int slot, int bytes) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) filled[slot].Arrive(kByTma ? bytes : 0);
  }

  int Take() {
    filled[slot_].Await(lap_);
    return Advance();
  }

  static void Free(int slot) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) freed[slot].Arrive(0);
  }

 private:
  int Advance() {
    const int slot = slot_++;
    if (slot_ == end_) slot_ = first_, lap_ ^= 1;
    return slot;
  }

  int first_, end_, slot_, lap_ = 0;
};

}  // namespace jaxdnn::cuda
