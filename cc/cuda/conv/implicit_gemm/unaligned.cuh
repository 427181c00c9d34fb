// A vector of 16-bit elements at any address, which is loaded in whole words.

#pragma once

#include "cuda/arch/pack.cuh"

namespace jaxdnn::cuda {

// Only its first kLongest elements can be other than 0. If kEndsOdd, the array may end within a
// word.
template <int kLongest, bool kEndsOdd>
class Unaligned {
 public:
  // Elements before `begin` and from `end` on become zeros. A word of only those is not read.
  __device__ __forceinline__ void Load(const void* first, int begin, int end) {
    const auto address = reinterpret_cast<uint64_t>(first);
    const uint32_t is_odd = address / 2 % 2;
    const uint32_t wanted = ~(~0u << Clamp(end, 0, kLongest)) & ~0u << Clamp(begin, 0, kLongest);
    flags_ = wanted << 8 | is_odd << 4;
    Each<kWords>([&](int i) {
      const auto* from = reinterpret_cast<const uint32_t*>(address & ~uint64_t{3}) + i;
      const uint32_t halves = wanted << is_odd >> 2 * i & 3;
      if (kEndsOdd && halves == 1) {
        words_[i] = *reinterpret_cast<const unsigned short*>(from);
      } else {
        words_[i] = halves ? __ldg(from) : 0;
      }
    });
  }

  // This is what waits for the loads.
  __device__ __forceinline__ Pack<uint32_t, 4> Aligned() const {
    Pack<uint32_t, 4> vector = {};
    Each<CeilDiv(kLongest, 2)>([&](int i) {
      const uint32_t mask =
          (flags_ & 0x100 << 2 * i ? 0xffff : 0) | (flags_ & 0x200 << 2 * i ? 0xffff0000 : 0);
      vector.parts[i] = __funnelshift_r(words_[i], words_[Min(i + 1, kWords - 1)], flags_) & mask;
    });
    return vector;
  }

 private:
  static constexpr int kWords = kLongest / 2 + 1;

  uint32_t words_[kWords];
  uint32_t flags_;  // The shift in bits, and from bit 8 on, which elements are wanted.
};

}  // namespace jaxdnn::cuda
