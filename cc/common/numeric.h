// Small numeric helpers for host and device code alike.

#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define JAXDNN_SHARED __host__ __device__ __forceinline__
#else
#define JAXDNN_SHARED inline
#endif

namespace jaxdnn {

// The type that arithmetic on T runs in.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
struct Tag {
  using Type = T;
};

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <typename A, typename B>
JAXDNN_SHARED constexpr auto CeilDiv(A a, B b) {
  return (a + b - 1) / b;
}

// Cuts `count` into the fewest equal parts of at most `most`, and returns their size.
inline int64_t PartSize(int64_t count, int64_t most) {
  return CeilDiv(count, CeilDiv(count, most));
}

template <typename T>
JAXDNN_SHARED constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JAXDNN_SHARED constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
JAXDNN_SHARED constexpr T Clamp(T value, T low, T high) {
  return Min(Max(value, low), high);
}

JAXDNN_SHARED double Exp(double x) { return std::exp(x); }
JAXDNN_SHARED double Reciprocal(double x) { return 1 / x; }

JAXDNN_SHARED double InverseRoot(double x) { return 1 / std::sqrt(x); }

// The GPU's approximations are good to a few units in the last place, and keep these ops
// bound by memory.
JAXDNN_SHARED float Exp(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634f));
  return x;
#else
  return std::exp(x);
#endif
}

JAXDNN_SHARED float Reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

JAXDNN_SHARED float InverseRoot(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / std::sqrt(x);
#endif
}

// Next to 1, the rough one has an absolute error of 2^-21, which half precision cannot show.
template <bool kRough, typename A>
JAXDNN_SHARED A Log(A x) {
#ifdef __CUDA_ARCH__
  if constexpr (kRough) return __logf(x);
#endif
  return std::log(x);
}

// Divides numbers below 2^31 by a fixed divisor, with a multiplication and a shift.
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1;
  int shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(Max<int64_t>(divisor, 1)) {
    while ((int64_t{1} << shift) < value) ++shift;
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }

  JAXDNN_SHARED int Divide(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
  }

  // Returns the remainder, and leaves the quotient in `n`.
  JAXDNN_SHARED int Peel(int& n) const {
    const int quotient = Divide(n), remainder = n - quotient * value;
    n = quotient;
    return remainder;
  }
};

}  // namespace jaxdnn
