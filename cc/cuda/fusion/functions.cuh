// What printed expressions call, beyond CUDA's own mathematics and common/numeric.h.

#pragma once

#include "common/numeric.h"

namespace jaxdnn::cuda {

// As in JAX, these pass a NaN on.
__device__ __forceinline__ double Maximum(double a, double b) { return a > b || a != a ? a : b; }
__device__ __forceinline__ double Minimum(double a, double b) { return a < b || a != a ? a : b; }

__device__ __forceinline__ float Maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float Minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// As e4m3. What is too large saturates.
template <typename A>
__device__ __forceinline__ uint32_t FourInFp8(const A* values) {
  uint32_t word;
  asm("{.reg .b16 low, high;"
      " cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return word;
}

// The hardware's sine and cosine are good to 2^-20 between -pi and pi, which half precision cannot
// show. The library's are ten times as long, and would be inlined for each of a thread's elements.
__device__ __forceinline__ float WithinOneTurn(float angle) {
  const float turns = rintf(angle * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
}

// T is the type to whose precision the kernel's values are rounded.
template <typename T>
__device__ __forceinline__ Wide<T> Sin(Wide<T> angle) {
  if constexpr (sizeof(T) > 2) {
    return sin(angle);
  } else {
    // Next to 0 the hardware's absolute error would be a large share of the result.
    const float rest = WithinOneTurn(angle);
    return fabsf(rest) < 0x1p-6f ? rest : __sinf(rest);
  }
}

template <typename T>
__device__ __forceinline__ Wide<T> Cos(Wide<T> angle) {
  if constexpr (sizeof(T) > 2) {
    return cos(angle);
  } else {
    return __cosf(WithinOneTurn(angle));
  }
}

}  // namespace jaxdnn::cuda
