// Stands in for the header of this name in cc.

#pragma once

#include "threads.h"

namespace jaxdnn::cuda {

inline char* SharedMemory() { return emulator::shared.data(); }

inline int OwnWarp() { return threadIdx.x / 32; }

inline unsigned Opaque(unsigned value) { return value; }

inline void KeepInRegister(float&) {}

inline void SyncGrid() { emulator::Wait(emulator::Thread::kAtGridBarrier); }

template <typename P>
void CopyAsync(P* to, const P* from) {
  emulator::RequireShared(to, sizeof(P));
  emulator::Copy copy = {to, {}, sizeof(P)};
  std::memcpy(copy.bytes, from, sizeof(P));
  emulator::threads[emulator::running].batches.back().push_back(copy);
}

inline void EndCopyBatch() { emulator::threads[emulator::running].batches.emplace_back(); }

template <int kPending>
void AwaitCopies() {
  auto& batches = emulator::threads[emulator::running].batches;
  for (; batches.size() > kPending + 1; batches.erase(batches.begin())) {
    for (const emulator::Copy& copy : batches.front()) std::memcpy(copy.to, copy.bytes, copy.size);
  }
}

inline void PublishWrites() {}

inline void PrefetchToL2(const void*) {}

}  // namespace jaxdnn::cuda
