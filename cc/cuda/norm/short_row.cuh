// A row that kLanes neighbouring threads hold in registers, with up to kHeld vectors each.

#pragma once

#include "cuda/arch/intrinsics.cuh"
#include "variant.cuh"

namespace jaxdnn::cuda {

constexpr int kRowsOfBlock = kThreads / kLanes;

// A thread whose row lies past the end still takes part in the warp's shuffles.
class ShortRow {
 public:
  __device__ ShortRow(int64_t first_of_block, int64_t rows)
      : index(first_of_block + threadIdx.x / kLanes), exists(index < rows) {}

  static __device__ __forceinline__ int Column(int k) {
    return (k * kLanes + threadIdx.x % kLanes) * V;
  }

  __device__ __forceinline__ int64_t At(int k) const { return index * kWidth + Column(k); }

  // Calls f(k) for each vector that this thread holds.
  template <typename F>
  __device__ __forceinline__ void ForEach(F f) const {
    Each<kHeld>([&](int k) {
      if (exists && ((k + 1) * kLanes * V <= kWidth || Column(k) < kWidth)) f(k);
    });
  }

  // All of the row's threads get the same bits.
  static __device__ __forceinline__ A Mean(A own_sum) {
#pragma unroll
    for (int gap = kLanes / 2; gap > 0; gap /= 2) own_sum += __shfl_xor_sync(~0u, own_sum, gap);
    return own_sum * (A(1) / kWidth);
  }

  const int64_t index;
  const bool exists;
};

}  // namespace jaxdnn::cuda
