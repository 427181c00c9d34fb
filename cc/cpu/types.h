// The element types on the CPU. The two 16-bit types only store; arithmetic runs in float.

#pragma once

#include <cstring>

#include "common/call.h"
#include "common/numeric.h"

namespace jaxdnn::cpu {

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

// Drops the `count` low bits, rounding to the nearest and ties to even.
inline uint32_t RoundOff(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value)
      : bits(value != value ? 0x7fc0 : RoundOff(BitCast<uint32_t>(value), 16)) {}
  explicit operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  explicit Float16(float value) {
    const float size = std::abs(value);
    if (!(size < 65520.0f)) {
      bits = value != value ? 0x7e00 : 0x7c00;
    } else if (size < 0x1p-14f) {
      // Next to 0.5, floats are spaced as the subnormals are, so the addition does the rounding.
      bits = BitCast<uint32_t>(size + 0.5f) - BitCast<uint32_t>(0.5f);
    } else {
      bits = RoundOff(BitCast<uint32_t>(size) - kRebias, 13);
    }
    bits |= BitCast<uint32_t>(value) >> 16 & 0x8000;
  }

  explicit operator float() const {
    const uint32_t size = bits & 0x7fff;
    const float value = size < 0x400    ? size * 0x1p-24f
                        : size < 0x7c00 ? BitCast<float>((size << 13) + kRebias)
                                        : BitCast<float>(size << 13 | 0x7f800000);
    return bits & 0x8000 ? -value : value;
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

template <typename F>
void DispatchFloat(DType type, F f) {
  switch (type) {
    case DType::kF16:
      return f(Tag<Float16>());
    case DType::kBF16:
      return f(Tag<BFloat16>());
    case DType::kF32:
      return f(Tag<float>());
    case DType::kF64:
      return f(Tag<double>());
    default:
      Fail("it takes floats, not ", NameOf(type));
  }
}

}  // namespace jaxdnn::cpu
