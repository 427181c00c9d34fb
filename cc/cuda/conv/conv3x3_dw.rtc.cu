// A 3x3 convolution's weight gradient on Hopper. A block sums 64 inputs by 64 outputs over its
// share of the tiles. Each of its three warpgroups has a row of the window, in one product.

#include "cuda/conv/conv3x3.cuh"

namespace jaxdnn::cuda {

// A slot holds a tile of dy, and then one of x with its halo.
constexpr int kSlotBytes = kDyBytes + kTileBytes;

__device__ __forceinline__ uint32_t SlotAt(int slot) {
  return SharedAddress() + kHeaderBytes + slot * kSlotBytes;
}

__device__ __forceinline__ void Produce(const Parameters& p, int input, int output) {
  Ring ring(0, kSlots);
  const int height = p.tiling.height;
  const Section section = p.x.Find(input);
  for (int tile = blockIdx.y; tile < p.tiling.count; tile += gridDim.y) {
    const int slot = ring.Claim(height * kTileWidth * kRowBytes + (height + 2) * kHaloPitch);
    LoadBox(slot, SlotAt(slot), p.dy, Corner(p.tiling, tile), output);
    LoadBox(slot, SlotAt(slot) + kDyBytes, p.x.of[section.number],
            Corner(p.tiling, tile, p.up, p.left), input - section.start);
  }
}

__device__ __forceinline__ void Consume(const Parameters& p, int input, int output, int warp) {
  Ring ring(0, kSlots);
  Sums<3 * kPanelColumns> sums = {};
  for (int tile = blockIdx.y; tile < p.tiling.count; tile += gridDim.y) {
    const int slot = ring.Take();
    const uint32_t dy = SlotAt(slot), x = dy + kDyBytes + warp / 4 * kHaloPitch;
#pragma unroll 1
    for (int row = 0; row < p.tiling.height; row += 2) {
      sums.Begin();
      // The second and third 64 columns are the same tile, one and two pixels on.
      sums.Add<T, kRows>({dy + row * kTileWidth * kRowBytes},
                         {x + row * kHaloPitch, kHaloPitch, kRowBytes});
      sums.Commit();
    }
    sums.Await();
    Ring::Free(slot);
  }

  input += threadIdx.x % 4 * 2;
  output += warp % 4 * 16 + threadIdx.x % 32 / 4;
  const int64_t first_tap = blockIdx.y * 9 + warp / 4 * 3;
  float* to = p.partials + (first_tap * p.inputs + input) * p.outputs + output;
  Each<3>([&](int tap) {
    Each<8>([&](int j) {
      const float* values = sums.values + 32 * tap + 4 * j;
      Each<2>([&](int half) {
        if (input + 8 * j >= p.inputs || output + 8 * half >= p.outputs) return;
        to[8 * half] = values[2 * half];
        to[8 * half + p.outputs] = values[2 * half + 1];
      });
      to += 8 * p.outputs;
    });
    to += (p.inputs - kPanelColumns) * p.outputs;
  });
}

// After the warps that multiply, one loads the tiles.
__global__ void __launch_bounds__(32 * (kWarps + 1), 1)
    Conv3x3DwKernel(const __grid_constant__ Parameters p) {
  Ring::SetUp(kWarps);
  const int warp = OwnWarp(), across = CeilDiv(p.inputs, kPanelColumns);
  const int input = blockIdx.x % across * kPanelColumns,
            output = blockIdx.x / across * kPanelColumns;
  if (warp < kWarps) return Consume(p, input, output, warp);
  if (threadIdx.x == 32 * kWarps) Produce(p, input, output);
}

}  // namespace jaxdnn::cuda
