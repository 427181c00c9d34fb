// Matrix products of 16-bit floats or TF32 by a warp, summed in float, on Ampere and newer.

#pragma once

#include "cuda/arch/pack.cuh"

namespace jaxdnn::cuda {

// Loads four 8x8 matrices from shared memory. Lane 8 * i + r gives row r of matrix i.
template <bool kTransposed>
__device__ __forceinline__ void LoadFragments(uint32_t address, uint32_t (&f)[4]) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
  }
}

// Loads two such matrices, whose rows the first 16 lanes give.
template <bool kTransposed>
__device__ __forceinline__ void LoadFragments(uint32_t address, uint32_t (&f)[2]) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(f[0]), "=r"(f[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(f[0]), "=r"(f[1])
                 : "r"(address)
                 : "memory");
  }
}

template <bool kTransposed, int kCount>
__device__ __forceinline__ void LoadFragments(const void* row, uint32_t (&f)[kCount]) {
  LoadFragments<kTransposed>(static_cast<uint32_t>(__cvta_generic_to_shared(row)), f);
}

// sums (16x8) += a (16x16) @ b (16x8). Lane 4 * r + c has columns 2 * c and 2 * c + 1, of row r
// and then of row r + 8. In TF32, the same registers hold a depth of 8.
template <typename T>
__device__ __forceinline__ void MultiplyAdd(const uint32_t (&a)[4], const uint32_t* b,
                                            float (&sums)[4]) {
#define JAXDNN_MMA(depth, type)                                     \
  asm("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, float>) {
    JAXDNN_MMA("8", "tf32");
  } else if constexpr (std::is_same_v<T, __half>) {
    JAXDNN_MMA("16", "f16");
  } else {
    JAXDNN_MMA("16", "bf16");
  }
#undef JAXDNN_MMA
}

// The tensor cores would only cut the low bits off, which biases a sum.
__device__ __forceinline__ void RoundToTf32(uint32_t& bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(BitCast<float>(bits)));
}

// Like CopyAsync, but writes zeros unless `present`. What is `kShared` stays in L1, as copies of
// under 16 bytes always do.
template <bool kShared = false, int kBytes = 16>
__device__ __forceinline__ void CopyOrClearAsync(void* to, const void* from, bool present) {
  const unsigned address = __cvta_generic_to_shared(to), size = present ? kBytes : 0;
  if constexpr (kShared || kBytes < 16) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from),
                 "n"(kBytes), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(size)
                 : "memory");
  }
}

}  // namespace jaxdnn::cuda
