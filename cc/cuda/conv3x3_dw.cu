// A 3x3 convolution's weight gradient on Hopper. A block sums 64 inputs by 64 outputs over its
// share of the tiles. Each of its three warpgroups has a row of the window, in one product.

#include "cuda/conv3x3.cuh"
#include "cuda/partials.h"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace hopper {
namespace {

constexpr int kWarps = 12;  // One more loads the tiles.
constexpr int kTallest = 16;
constexpr int kSlots = 5;
constexpr int kDyBytes = kTallest * kTileWidth * kRowBytes;
constexpr int kSlotBytes = kDyBytes + RimmedBytes(kTallest);

struct Problem {
  CUtensorMap x, dy;
  Tiling tiling;
  int inputs, outputs;
  int2 low;
  float* partials;
};

#ifdef JAXDNN_COMPILING_HOPPER

__device__ __forceinline__ uint32_t SlotAt(int slot) {
  return SharedAddress() + kHeaderBytes + slot * kSlotBytes;
}

__device__ __forceinline__ void Produce(const Problem& p, int input, int output) {
  Ring ring(0, kSlots);
  const int height = p.tiling.height;
  for (int tile = blockIdx.y; tile < p.tiling.count; tile += gridDim.y) {
    const int slot = ring.Claim(height * kTileWidth * kRowBytes + (height + 2) * kRimmedPitch);
    Ring::Load(slot, SlotAt(slot), p.dy, p.tiling.Corner(tile), output);
    Ring::Load(slot, SlotAt(slot) + kDyBytes, p.x, p.tiling.Corner(tile, p.low), input);
  }
}

template <typename T>
__device__ __forceinline__ void Consume(const Problem& p, int input, int output, int warp) {
  Ring ring(0, kSlots);
  Sums<3 * kPanelColumns> sums = {};
  for (int tile = blockIdx.y; tile < p.tiling.count; tile += gridDim.y) {
    const int slot = ring.Take();
    const uint32_t dy = SlotAt(slot), x = dy + kDyBytes + warp / 4 * kRimmedPitch;
#pragma unroll 1
    for (int row = 0; row < p.tiling.height; row += 2) {
      sums.Begin();
      // The second and third 64 columns are the same tile, one and two pixels on.
      sums.template Add<T, kRows>({dy + row * kTileWidth * kRowBytes},
                                  {x + row * kRimmedPitch, kRimmedPitch, kRowBytes});
      sums.Commit();
    }
    sums.Await();
    Ring::Free(slot);
  }

  input += threadIdx.x % 4 * 2, output += warp % 4 * 16 + threadIdx.x % 32 / 4;
  const int64_t first_tap = blockIdx.y * 9 + warp / 4 * 3;
  float* to = p.partials + (first_tap * p.inputs + input) * p.outputs + output;
  Each<3>([&](int tap) {
    Each<8>([&](int j) {
      const float* values = sums.values + 32 * tap + 4 * j;
      Each<2>([&](int half) {
        if (input + 8 * j >= p.inputs || output + 8 * half >= p.outputs) return;
        to[8 * half] = values[2 * half], to[8 * half + p.outputs] = values[2 * half + 1];
      });
      to += 8 * p.outputs;
    });
    to += (p.inputs - kPanelColumns) * p.outputs;
  });
}

#endif

template <typename T>
__global__ void __launch_bounds__(32 * (kWarps + 1), 1)
    Conv3x3DwKernel(const __grid_constant__ Problem p) {
#ifdef JAXDNN_COMPILING_HOPPER
  Ring::SetUp(kWarps);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), across = CeilDiv(p.inputs, kPanelColumns);
  const int input = blockIdx.x % across * kPanelColumns,
            output = blockIdx.x / across * kPanelColumns;
  if (warp < kWarps) return Consume<T>(p, input, output, warp);
  if (threadIdx.x == 32 * kWarps) Produce(p, input, output);
#endif
}

}  // namespace
}  // namespace hopper

void Conv3x3Dw(const Call& call) {
  using namespace hopper;
  ForEach3x3(call, ConvPass::kDw, [&](auto tag, const ConvProblem& c, int64_t group) {
    const Buffer &x = call.Get("x"), &dy = call.Get("y"), &w = call.Get("w");
    const int rows = c.window.h.out, height = 2 * CeilDiv(rows, 2 * CeilDiv(rows, kTallest));
    const Problem p = {MapImages(c.x, x.shape, height + 2, kRimmedWidth),
                       MapImages(c.y, dy.shape, height, kTileWidth),
                       Tiling(dy.shape, height),
                       static_cast<int>(c.inputs),
                       static_cast<int>(c.outputs),
                       {c.window.w.low, c.window.h.low},
                       static_cast<float*>(call.workspace)};
    const int parts = CeilDiv(p.inputs, kPanelColumns) * CeilDiv(p.outputs, kPanelColumns);
    const int64_t room = call.workspace_bytes / (w.size() * sizeof(float));
    Require(room > 0, "the workspace is too small");
    const int resident = Max(CurrentDevice().multiprocessors / parts, 1);
    const int shares = Min<int64_t>(Min(resident, p.tiling.count), room);
    Launch(call, Conv3x3DwKernel<typename decltype(tag)::Type>,
           {dim3(parts, shares), 32 * (kWarps + 1), kHeaderBytes + kSlots * kSlotBytes}, p);
    AddPartials(call, shares, w, group);
  });
}

}  // namespace jaxdnn::cuda
