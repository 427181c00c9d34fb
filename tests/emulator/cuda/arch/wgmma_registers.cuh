// Stands in for the header of this name in cc. Each warp computes its own 16 rows.

#pragma once

#include "cuda/arch/mma.cuh"
#include "cuda/arch/ring.cuh"

namespace jaxdnn::cuda {

template <typename T, typename Right, bool kTransposed, int kSteps, int kRows, int kVectors,
          typename LoadLeft, typename FindRight>
void MultiplyInWarpgroup(LoadLeft left, FindRight right, float (&sums)[kRows][kVectors][4]) {
  const int lane = threadIdx.x % 32;
  for (int step = 0; step < kSteps; ++step) {
    uint32_t a[kRows][4], b[2];
    for (int i = 0; i < kRows; ++i) left(step, i, a[i]);
    for (int j = 0; j < kVectors; ++j) {
      const int offset = kTransposed ? lane % 16 * Right::kRowBytes + Right::Offset(j)
                                     : (8 * j + lane % 8) * Right::kRowBytes + lane / 8 % 2 * 16;
      LoadFragments<kTransposed>(SharedMemory() + Right::Swizzled(right(step) + offset), b);
      for (int i = 0; i < kRows; ++i) MultiplyAdd<T>(a[i], b, sums[i][j]);
    }
  }
}

}  // namespace jaxdnn::cuda
