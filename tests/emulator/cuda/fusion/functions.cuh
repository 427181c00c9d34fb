// Stands in for the header of this name in cc.

#pragma once

#include "common/numeric.h"

namespace jaxdnn::cuda {

inline float Maximum(float a, float b) { return a > b || a != a ? a : b; }
inline float Minimum(float a, float b) { return a < b || a != a ? a : b; }

inline float FromFp8(uint8_t bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  const float size = exponent ? std::ldexp(8 + fraction, exponent - 10) : std::ldexp(fraction, -9);
  return (bits & 127) == 127 ? NAN : bits >> 7 ? -size : size;
}

// A tie goes to the even code.
inline uint32_t FourInFp8(const float* values) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    const float size = std::fabs(values[i]);
    auto is_passed = [&](uint32_t code) {
      const float middle = (FromFp8(code) + FromFp8(code + 1)) / 2;
      return size > middle || (size == middle && code % 2);
    };
    uint32_t code = std::isnan(size) ? 127 : 0;
    while (code < 126 && is_passed(code)) ++code;
    word |= (code | std::signbit(values[i]) << 7) << 8 * i;
  }
  return word;
}

}  // namespace jaxdnn::cuda
