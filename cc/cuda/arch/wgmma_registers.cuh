// Hopper's warpgroup products with the left factor in registers, in the fragments of mma.cuh.
//
// The instruction names each of its sums, so a variant that uses it defines JAXDNN_WGMMA_INTO for
// its type and width (jaxdnn/_ops/conv/implicit_gemm/columns.py).

#pragma once

#include "cuda/arch/pack.cuh"
#include "cuda/arch/ring.cuh"

namespace jaxdnn::cuda {

// sums[i] += left(step, i) @ right(step), for each step and i. Four warps call it together.
//
// `left` loads a warp's fragments. `right` returns a place in the Panels `Right`, before the
// swizzle. Those have a row for each column, or if kTransposed for each step of the depth.
template <typename T, typename Right, bool kTransposed, int kSteps, int kRows, int kVectors,
          typename LoadLeft, typename FindRight>
__device__ __forceinline__ void MultiplyInWarpgroup(LoadLeft left, FindRight right,
                                                    float (&sums)[kRows][kVectors][4]) {
#ifdef JAXDNN_WGMMA_INTO
  constexpr int kProducts = kSteps * kRows;
  constexpr uint64_t kSwizzle = Right::kRowBytes == 128 ? 1 : Right::kRowBytes == 64 ? 2 : 3;
  constexpr uint64_t kPitches =
      uint64_t{8 * Right::kRowBytes / 16} << 32 | (kTransposed ? Right::kPanelBytes / 16 : 1) << 16;
  // This keeps the compiler from moving the sums' uses in among the products.
  auto pin = [&] {
    Each<4 * kRows * kVectors>([&](int i) {
      asm volatile("" : "+f"(sums[i / 4 / kVectors][i / 4 % kVectors][i % 4])::"memory");
    });
  };
  pin();
  // Each batch's fragments are loaded while the batch before it is multiplied.
  Each<CeilDiv(kProducts, kBatch)>([&](int batch) {
    uint32_t a[kBatch][4];
    auto each_product = [&](auto f) {
      Each<kBatch>([&](int k) {
        const int product = batch * kBatch + k;
        if (product < kProducts) f(product / kRows, product % kRows, a[k]);
      });
    };
    each_product(left);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    each_product([&](int step, int i, const uint32_t (&fragments)[4]) {
      const uint32_t start = (SharedAddress() & 0x3ffff) / 16 + unsigned(right(step)) / 16;
      JAXDNN_WGMMA_INTO(sums[i], fragments, (kSwizzle << 62 | kPitches) + start, int{kTransposed});
    });
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
  });
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin();
#endif
}

}  // namespace jaxdnn::cuda
