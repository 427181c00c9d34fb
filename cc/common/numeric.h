// Small numeric helpers for host and device code alike.

#pragma once

#ifdef __CUDACC_RTC__
#include "cuda/arch/standard_library.cuh"
#else
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#endif

// On the CPU, a bulky function is called, and a loop over lanes is left for the vectoriser.
// JAXDNN_UNROLL is for a loop over an array that must stay in registers.
#ifdef __CUDACC__
#define JAXDNN_SHARED_BULKY JAXDNN_SHARED
#define JAXDNN_EACH_LANE _Pragma("unroll")
#define JAXDNN_UNROLL _Pragma("unroll")
#define JAXDNN_SHARED __host__ __device__ __forceinline__
#else
#define JAXDNN_SHARED_BULKY __attribute__((noinline))
#define JAXDNN_EACH_LANE _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#define JAXDNN_UNROLL _Pragma("GCC unroll 32")
#define JAXDNN_SHARED inline __attribute__((always_inline))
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
struct Constant {
  static constexpr int value = kValue;
  JAXDNN_SHARED constexpr operator int() const { return kValue; }
};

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
  // Unlike the C library's, this vectorises: 2^n times a Taylor series in the rest.
  constexpr float kRounder = 0x1.8p23f;
  const float rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const float series =
      1 + r * (1 + r * (1 / 2.f +
                        r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f +
                                                            r * (1 / 720.f + r * (1 / 5040.f)))))));
  uint32_t bits;
  float power;
  std::memcpy(&bits, &rounded, sizeof(bits));
  bits = (bits + 127) << 23;
  std::memcpy(&power, &bits, sizeof(bits));
  const float value = series * power;
  return x < -87.3f ? 0 : x > 88.3f ? INFINITY : value;
#endif
}

JAXDNN_SHARED double Tanh(double x) { return std::tanh(x); }
JAXDNN_SHARED double NormalCdf(double z) { return 0.5 * (1 + std::erf(z * 0.7071067811865476)); }

JAXDNN_SHARED float Tanh(float x) {
#ifdef __CUDA_ARCH__
  return std::tanh(x);
#else
  const float s = x * x, far = 1 - 2 / (Exp(2 * x) + 1);
  const float near =
      x + x * s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f))));
  return s < 0.09f ? near : far;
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

// Abramowitz and Stegun's formula 7.1.26, which is good to 1.5e-7. CUDA's erf is twice as long.
JAXDNN_SHARED float NormalCdf(float z) {
  const float t = Reciprocal(1 + 0.3275911f * 0.70710678f * fabsf(z));
  const float tail =
      Exp(z * z * -0.5f) * t *
      (0.127414796f +
       t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f))));
  return z < 0 ? tail : 1 - tail;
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

template <typename A>
JAXDNN_SHARED A Sigmoid(A z) {
  return Reciprocal(1 + Exp(-z));
}

// Written so that NaN passes.
template <typename A>
JAXDNN_SHARED A Clip(A z, A ceiling) {
  return z < 0 ? 0 : z > ceiling ? ceiling : z;
}

template <typename A>
JAXDNN_SHARED A HardSigmoid(A z) {
  return Clip(z + 3, A(6)) * A(1.0 / 6);
}

// The approximation of NormalCdf by a tanh, as in GELU.
constexpr double kTanhGain = 1.5957691216057308;  // 2 * sqrt(2 / pi)
constexpr double kTanhCubic = 0.044715;

template <typename A>
JAXDNN_SHARED A TanhCdf(A z) {
  return Sigmoid(A(kTanhGain) * z * (1 + A(kTanhCubic) * z * z));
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
