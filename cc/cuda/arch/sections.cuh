// An array that may be stored in sections, side by side along its channels. Each section is an
// array of its own, and holds whole vectors. jaxdnn/_core/sections.py has the other side.

#pragma once

namespace jaxdnn::cuda {

struct Section {
  int number, start, width;
};

// `Each` is what a kernel needs of one section, such as a pointer. kRoom is a power of two, so that
// similar layers share a variant, and the first sections are empty if there are fewer.
template <typename Each, int kRoom>
struct InSections {
  Each of[kRoom];
  int starts[kRoom + 1];

  // A channel past the end counts as the last section's.
  __device__ __forceinline__ Section Find(int channel) const {
    if constexpr (kRoom == 1) return {0, 0, starts[1]};
    int number = 0;
#pragma unroll
    for (int step = kRoom / 2; step > 0; step /= 2) {
      if (channel >= starts[number + step]) number += step;
    }
    return {number, starts[number], starts[number + 1] - starts[number]};
  }
};

}  // namespace jaxdnn::cuda
