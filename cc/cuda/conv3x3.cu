// A 3x3 convolution and its data gradient on Hopper. A block keeps to 64 channels of the result.
// Its two warpgroups have a tile each, and share the weights, which stream past a tap at a time.

#include "cuda/conv3x3.cuh"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace hopper {
namespace {

constexpr int kWarps = 8;  // Two more load the tiles and the taps.
constexpr int kTileSlots = 2;
constexpr int kTapSlots = 6;
constexpr int kTapBytes = kPanelColumns * kRowBytes;

struct Problem {
  CUtensorMap source, w, result;
  Tiling tiling;
  int panels, channels;  // Of the source, and of the result.
  int2 low;
  const float *gain, *bias;
  bool relu;
};

#ifdef JAXDNN_COMPILING_HOPPER

// In taps. One warpgroup runs ahead, so that each multiplies while the other stores.
constexpr int kLead = 2;

__device__ __forceinline__ uint32_t TapAt(int slot) {
  return SharedAddress() + kHeaderBytes + (slot - kTileSlots) * kTapBytes;
}

template <int kHeight>
__device__ __forceinline__ uint32_t TileAt(int slot, int group) {
  return TapAt(kTileSlots + kTapSlots) + (2 * slot + group) * RimmedBytes(kHeight);
}

// Calls f(the first of two tiles) for each pair of this block.
template <typename F>
__device__ __forceinline__ void ForEachPair(const Problem& p, F f) {
#pragma unroll 1
  for (int tile = 2 * blockIdx.y; tile < p.tiling.count; tile += 2 * gridDim.y) f(tile);
}

template <int kHeight>
__device__ __forceinline__ void LoadTiles(const Problem& p) {
  Ring ring(0, kTileSlots);
  ForEachPair(p, [&](int tile) {
    for (int panel = 0; panel < p.panels; ++panel) {
      const int channel = panel * kPanelColumns;
      // A slot is free too late to wait for memory.
      Each<2>(
          [&](int group) { PrefetchBox(p.source, p.tiling.Corner(tile + group, p.low), channel); });
      const int slot = ring.Claim(2 * (kHeight + 2) * kRimmedPitch);
      Each<2>([&](int group) {
        Ring::Load(slot, TileAt<kHeight>(slot, group), p.source,
                   p.tiling.Corner(tile + group, p.low), channel);
      });
    }
  });
}

template <bool kForward>
__device__ __forceinline__ void LoadTaps(const Problem& p) {
  Ring ring(kTileSlots, kTileSlots + kTapSlots);
  const int own = blockIdx.x * kPanelColumns;
  ForEachPair(p, [&](int) {
    for (int summed = 0; summed < p.panels * kPanelColumns; summed += kPanelColumns) {
#pragma unroll 1
      for (int tap = 0; tap < 9; ++tap) {
        const int slot = ring.Claim(kTapBytes);
        kForward ? Ring::Load(slot, TapAt(slot), p.w, {0, tap, summed}, own)
                 : Ring::Load(slot, TapAt(slot), p.w, {0, 8 - tap, own}, summed);
      }
    }
  });
}

// The sums go out, transposed, through the memory that held their tile.
template <typename T, int kHeight>
__device__ __forceinline__ void StoreTile(const Problem& p, const float (&sums)[4 * kHeight],
                                          const float (&gain)[2], const float (&bias)[2],
                                          uint32_t room, int tile, int warp) {
  const int lane = threadIdx.x % 32;
  const uint32_t first = room + Swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2);
  SyncWarps(2 + warp / 4, 4);
  Each<kHeight / 2>([&](int rows) {
    uint32_t words[4];
    Each<4>([&](int i) {
      const float values[] = {fma(sums[8 * rows + 2 * i], gain[i % 2], bias[i % 2]),
                              fma(sums[8 * rows + 2 * i + 1], gain[i % 2], bias[i % 2])};
      const auto pair = BitCast<Pair<T>>(Pack<T, 2>::From(values));
      words[i] = BitCast<uint32_t>(p.relu ? __hmax2_nan(pair, BitCast<Pair<T>>(0)) : pair);
    });
    StoreFragments<true>(first + rows * 2 * kTileWidth * kRowBytes, words);
  });
  PublishWrites();
  SyncWarps(2 + warp / 4, 4);
  if (threadIdx.x % 128) return;
  StoreBox(room, p.result, p.tiling.Corner(tile), blockIdx.x * kPanelColumns);
}

template <typename T, int kHeight, bool kForward>
__device__ __forceinline__ void Consume(const Problem& p, int warp) {
  const int group = warp / 4;
  float gain[2], bias[2];
  Each<2>([&](int i) {
    const int channel = blockIdx.x * kPanelColumns + warp % 4 * 16 + 8 * i + threadIdx.x % 32 / 4;
    gain[i] = kForward && p.gain && channel < p.channels ? p.gain[channel] : 1;
    bias[i] = p.bias && channel < p.channels ? p.bias[channel] : 0;
  });

  Ring tiles(0, kTileSlots), taps(kTileSlots, kTileSlots + kTapSlots);
  int leaving = -1;  // The slot that the last results may still be in.
  bool must_release = group == 0;
  if (group == 1) SyncWarps(1, kWarps);
  ForEachPair(p, [&](int tile) {
    Sums<kTileWidth * kHeight> sums;
    Each<4 * kHeight>([&](int i) { sums.values[i] = 0; });
    int slot;
#pragma unroll 1
    for (int panel = 0; panel < p.panels; ++panel) {
      slot = tiles.Take();
      const uint32_t pixels = TileAt<kHeight>(slot, group);
      int previous;
      Each<9>([&](int tap) {
        const int current = taps.Take();
        const uint32_t shifted = pixels + tap / 3 * kRimmedPitch + tap % 3 * kRowBytes;
        sums.Begin();
        Each<4>([&](int k) {
          sums.template Add<T, kForward ? kRows : kColumns, kColumns>(
              {TapAt(current) + k * (kForward ? 16 * kRowBytes : 32)},
              {shifted + 32 * k, kRimmedPitch});
        });
        sums.Commit();
        if (tap > 0) sums.template Await<1>(), Ring::Free(previous);
        if (tap == 1 && leaving >= 0) AwaitStores(), Ring::Free(leaving), leaving = -1;
        if (tap == kLead && must_release) ReleaseWarps(1, kWarps), must_release = false;
        previous = current;
      });
      sums.Await();
      Ring::Free(previous);
      if (panel + 1 < p.panels) Ring::Free(slot);
    }
    StoreTile<T, kHeight>(p, sums.values, gain, bias, TileAt<kHeight>(slot, group), tile + group,
                          warp);
    leaving = slot;
  });
  AwaitStores();
}

#endif

template <typename T, int kHeight, bool kForward>
__global__ void __launch_bounds__(32 * (kWarps + 2), 1)
    Conv3x3Kernel(const __grid_constant__ Problem p) {
#ifdef JAXDNN_COMPILING_HOPPER
  Ring::SetUp(kWarps);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < kWarps) return Consume<T, kHeight, kForward>(p, warp);
  if (threadIdx.x == 32 * kWarps) LoadTiles<kHeight>(p);
  if (threadIdx.x == 32 * (kWarps + 1)) LoadTaps<kForward>(p);
#endif
}

template <typename T, int kHeight, bool kForward>
void Run(const Call& call, const ConvProblem& c) {
  const Shape &source = call.Get(kForward ? "x" : "y").shape,
              &result = call.Get(kForward ? "y" : "x").shape;
  auto low = [](const Axis& axis) { return kForward ? axis.low : 2 - axis.low; };
  const Problem p = {MapImages(kForward ? c.x : c.y, source, kHeight + 2, kRimmedWidth),
                     MapImages(c.w, {1, 1, 9, c.inputs, c.outputs}, 1, kPanelColumns),
                     MapImages(kForward ? c.y : c.x, result, kHeight, kTileWidth),
                     Tiling(result, kHeight),
                     static_cast<int>(CeilDiv(source[4], kPanelColumns)),
                     static_cast<int>(result[4]),
                     {low(c.window.w), low(c.window.h)},
                     static_cast<const float*>(c.gain),
                     static_cast<const float*>(c.bias),
                     c.activation.kind == Activation::kRelu};
  const int parts = CeilDiv(p.channels, kPanelColumns);
  const int resident = Max(CurrentDevice().multiprocessors / parts, 1);
  const dim3 blocks(parts, Min(CeilDiv(p.tiling.count, 2), resident));
  const int bytes = kHeaderBytes + kTapSlots * kTapBytes + 2 * kTileSlots * RimmedBytes(kHeight);
  Launch(call, Conv3x3Kernel<T, kHeight, kForward>, {blocks, 32 * (kWarps + 2), bytes}, p);
}

template <bool kForward>
void Run(const Call& call) {
  ForEach3x3(call, kForward ? ConvPass::kY : ConvPass::kDx,
             [&](auto tag, const ConvProblem& c, int64_t) {
               using T = typename decltype(tag)::Type;
               Require(c.activation.kind <= Activation::kRelu, "its only activation is ReLU");
               const int rows = kForward ? c.window.h.out : c.window.h.in;
               CeilDiv(rows, 28) == CeilDiv(rows, 32) ? Run<T, 28, kForward>(call, c)
                                                      : Run<T, 32, kForward>(call, c);
             });
}

}  // namespace
}  // namespace hopper

void Conv3x3(const Call& call) { hopper::Run<true>(call); }
void Conv3x3Dx(const Call& call) { hopper::Run<false>(call); }

}  // namespace jaxdnn::cuda
