// Stands in for the header of this name in cc. It knows loads of five axes.

#pragma once

#include "cuda/arch/mma.cuh"
#include "cuda/arch/ring.cuh"

namespace jaxdnn::cuda {

using Element = std::conditional_t<JAXDNN_ITEMSIZE == 4, uint32_t,
                                   std::conditional_t<JAXDNN_ITEMSIZE == 2, uint16_t, uint8_t>>;

// Its axes run from the fastest to the slowest.
struct alignas(64) TensorMap {
  const Element* data;
  int64_t sizes[5], box[5], steps[5];
};

inline void LoadVolumeBox(int slot, uint32_t to, const TensorMap& map, const int (&at)[4],
                          int channel) {
  const int start[] = {channel, at[3], at[2], at[1], at[0]}, row = map.box[0] * sizeof(Element);
  int count = 1;
  for (int axis = 0; axis < 5; ++axis) {
    emulator::Require(map.box[axis] * map.steps[axis] <= 256 && map.steps[axis] <= 8,
                      "a box is too long");
    count *= map.box[axis];
  }
  emulator::Require((map.sizes[0] | channel) * sizeof(Element) % 16 == 0,
                    "a box's rows are misaligned");
  emulator::Require(to % (8 * row) == 0, "a box is misaligned in shared memory");
  for (int i = 0; i < count; ++i) {
    int64_t rest = i, index = 0, pitch = 1;
    bool inside = true;
    for (int axis = 0; axis < 5; rest /= map.box[axis], pitch *= map.sizes[axis++]) {
      const int64_t coordinate = start[axis] + rest % map.box[axis] * map.steps[axis];
      inside &= coordinate >= 0 && coordinate < map.sizes[axis];
      index += coordinate * pitch;
    }
    const uint32_t address = to + i * sizeof(Element);
    auto* element =
        reinterpret_cast<Element*>(SharedMemory() + (address ^ (address / 128 % (row / 16)) * 16));
    emulator::RequireShared(element, sizeof(Element));
    *element = inside ? map.data[index] : 0;
    if (sizeof(Element) == 4) RoundToTf32(*reinterpret_cast<uint32_t*>(element));
  }
  Ring::filled[slot].bytes -= count * sizeof(Element);
}

}  // namespace jaxdnn::cuda
