// What the implicit GEMM's kernels share: four producer warps feed the consumers through a ring.

#pragma once

#include "cuda/arch/mma.cuh"
#include "cuda/arch/panels.cuh"
#include "cuda/arch/tma.cuh"

namespace jaxdnn::cuda {

constexpr int kProducerWarps = 4, kProducers = 32 * kProducerWarps;

template <typename T>
constexpr int kVectorOf = 16 / sizeof(T);  // The elements in one row of a fragment.
constexpr int kTileColumns = 8;            // Those of one product.

// Returns the remainder, and leaves the quotient in `n`.
template <int kDivisor>
__device__ __forceinline__ int Peel(unsigned& n) {
  const unsigned remainder = n % kDivisor;
  n /= kDivisor;
  return remainder;
}

// Frees a slot from which `mma.sync` took its factors. An arrival can overtake an `ldmatrix` that
// is still queued, and TMA would then write over what that is to read. So the barrier's address is
// made to depend on the sums. A fence would also wait for the last tile's stores.
template <int kRows, int kColumns>
__device__ __forceinline__ void FreeOnceRead(int slot, const float (&sums)[kRows][kColumns][4],
                                             int any_size) {
  uint32_t bits = 0;
  Each<kRows * kColumns>(
      [&](int i) { bits |= BitCast<uint32_t>(sums[i / kColumns][i % kColumns][0]); });
  Ring::Free(slot + (bits & (any_size >> 31)));
}

// One producer warp's part in filling a slot.
struct Filling {
  int slot, warp;
  int bytes = 0;  // Those that its boxes will bring.

  __device__ __forceinline__ unsigned Thread() const { return threadIdx.x % kProducers; }

  __device__ __forceinline__ void Box(int place, const TensorMap& map, const int (&at)[4],
                                      int channel, int size) {
    if (threadIdx.x % 32 == 0) LoadVolumeBox(slot, SharedAddress() + place, map, at, channel);
    bytes += size;
  }

  template <bool kAnyByTma, bool kAllByTma>
  __device__ __forceinline__ void End() const {
    if constexpr (!kAllByTma) Ring::ExpectCopies(slot);
    Ring::Fill<kAnyByTma>(slot, bytes);
  }
};

// One copy to shared memory, where TMA cannot serve. What is wanted but not present becomes zeros.
template <typename T>
struct Piece {
  bool wanted, present;
  int place;
  const T* from;
};

// Copies the pieces locate(0) to locate(kCount - 1), of kPiece elements each.
template <typename T, int kPiece, int kCount, typename F>
__device__ __forceinline__ void CopyPieces(F locate) {
  Piece<T> pieces[kCount];
  if constexpr (kPiece * sizeof(T) >= 4) {
    Each<kCount>([&](int i) { pieces[i] = locate(i); });
    Each<kCount>([&](int i) {
      const auto [wanted, present, place, from] = pieces[i];
      if (!wanted) return;
      CopyOrClearAsync<false, kPiece * sizeof(T)>(SharedMemory() + place, from, present);
    });
  } else {
    // No asynchronous copy is as short as this, so all loads start before the first store.
    T elements[kCount];
    Each<kCount>([&](int i) {
      pieces[i] = locate(i);
      elements[i] = pieces[i].wanted && pieces[i].present ? *pieces[i].from : T(0.f);
    });
    Each<kCount>([&](int i) {
      if (pieces[i].wanted) *reinterpret_cast<T*>(SharedMemory() + pieces[i].place) = elements[i];
    });
  }
}

// Loads a factor's fragments from this lane's row. TMA has rounded what it copied to TF32.
template <typename T, bool kByTma, bool kTransposed, int kCount>
__device__ __forceinline__ void LoadFactor(int place, uint32_t (&fragments)[kCount]) {
  LoadFragments<kTransposed>(SharedMemory() + place, fragments);
  if constexpr (std::is_same_v<T, float> && !kByTma) {
    Each<kCount>([&](int i) { RoundToTf32(fragments[i]); });
  }
}

// Loads the right factors of kCount products, two at a time. `place(j, next)` is this lane's row in
// factor j, or for the warp's upper half in factor `next`.
template <typename T, bool kByTma, bool kTransposed, int kCount, typename F>
__device__ __forceinline__ void LoadRightFactors(F place, uint32_t (&factors)[kCount][2]) {
  Each<kCount / 2>([&](int pair) {
    uint32_t four[4];
    LoadFactor<T, kByTma, kTransposed>(place(2 * pair, 2 * pair + 1), four);
    Each<4>([&](int i) { factors[2 * pair + i / 2][i % 2] = four[i]; });
  });
  if constexpr (kCount % 2) {
    LoadFactor<T, kByTma, kTransposed>(place(kCount - 1, kCount - 1), factors[kCount - 1]);
  }
}

}  // namespace jaxdnn::cuda
