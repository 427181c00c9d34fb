// A 3x3 convolution and its data gradient on Hopper. A block keeps to 64 channels of the result.
// Its two warpgroups have a tile each, and share the weights, which stream past a tap at a time.

#include "cuda/arch/mma.cuh"
#include "cuda/conv/conv3x3.cuh"

namespace jaxdnn::cuda {

constexpr int kTapBytes = kPanelColumns * kRowBytes;
// Each warpgroup has one more barrier, for the epilogue's tensor.
constexpr int kFirstTensorSlot = kTileSlots + kTapSlots;
// In taps. One warpgroup runs ahead, so that each multiplies while the other stores.
constexpr int kLead = 2;

static_assert(Epilogue::kTensors <= 1 && Epilogue::kResults <= 2);

// A thread's sums of the epilogue's terms, for its two channels.
using Totals = float[Room(Epilogue::kSums)][2];

__device__ __forceinline__ int FirstChannel(int warp) {
  return blockIdx.x * kPanelColumns + warp % 4 * 16 + threadIdx.x % 32 / 4;
}

__device__ __forceinline__ uint32_t TapAt(int slot) {
  return SharedAddress() + kHeaderBytes + (slot - kTileSlots) * kTapBytes;
}

__device__ __forceinline__ uint32_t TileAt(int slot, int group) {
  return TapAt(kTileSlots + kTapSlots) + (2 * slot + group) * kTileBytes;
}

// Where the block's channels lie, in the result and in the epilogue's tensor.
struct OwnPanel {
  const Written& maps;
  int channel;

  __device__ explicit OwnPanel(const Parameters& p)
      : OwnPanel(p, p.written.Find(blockIdx.x * kPanelColumns)) {}
  __device__ OwnPanel(const Parameters& p, Section section)
      : maps(p.written.of[section.number]), channel(blockIdx.x * kPanelColumns - section.start) {}
};

// Calls f(the first of two tiles) for each pair of this block.
template <typename F>
__device__ __forceinline__ void ForEachPair(const Parameters& p, F f) {
#pragma unroll 1
  for (int tile = 2 * blockIdx.y; tile < p.tiling.count; tile += 2 * gridDim.y) f(tile);
}

__device__ __forceinline__ void LoadTiles(const Parameters& p) {
  Ring ring(0, kTileSlots);
  ForEachPair(p, [&](int tile) {
    auto corner = [&](int group) { return Corner(p.tiling, tile + group, p.up, p.left); };
    for (int panel = 0; panel < p.panels; ++panel) {
      const Section section = p.source.Find(panel * kPanelColumns);
      const TensorMap& source = p.source.of[section.number];
      const int channel = panel * kPanelColumns - section.start;
      // A slot is free too late to wait for memory.
      Each<2>([&](int group) { PrefetchBox(source, corner(group), channel); });
      const int slot = ring.Claim(2 * (kHeight + 2) * kHaloPitch);
      Each<2>(
          [&](int group) { LoadBox(slot, TileAt(slot, group), source, corner(group), channel); });
    }
    Each<2 * Epilogue::kTensors>([&](int group) {
      const OwnPanel own(p);
      PrefetchBox(own.maps.tensors[0], Corner(p.tiling, tile + group), own.channel);
    });
  });
}

__device__ __forceinline__ void LoadTaps(const Parameters& p) {
  Ring ring(kTileSlots, kTileSlots + kTapSlots);
  const int own = blockIdx.x * kPanelColumns;
  ForEachPair(p, [&](int) {
    for (int summed = 0; summed < p.panels * kPanelColumns; summed += kPanelColumns) {
#pragma unroll 1
      for (int tap = 0; tap < 9; ++tap) {
        const int slot = ring.Claim(kTapBytes);
        kForward ? LoadBox(slot, TapAt(slot), p.w, {0, tap, summed}, own)
                 : LoadBox(slot, TapAt(slot), p.w, {0, 8 - tap, own}, summed);
      }
    }
  });
}

// A warpgroup's sums go out, transposed, through the memory that held its tile. The epilogue's
// tensor comes in the same way, and each warp writes over just the part of it that it has read.
__device__ __forceinline__ void StoreTile(const Parameters& p, const float (&sums)[4 * kHeight],
                                          const Epilogue::Channels<8>& channels, Totals& totals,
                                          Ring& tensor_ring, uint32_t room, int tile, int warp) {
  const int lane = threadIdx.x % 32, group = warp / 4;
  const OwnPanel own(p);
  const bool leads = threadIdx.x % 128 == 0;
  const uint32_t first = room + Swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2);
  auto two_rows = [&](int pair) { return first + pair * 2 * kTileWidth * kRowBytes; };
  auto send = [&](int result) {
    PublishWrites();
    SyncWarps(2 + group, 4);
    if (leads) StoreBox(room, own.maps.results[result], Corner(p.tiling, tile), own.channel);
  };

  SyncWarps(2 + group, 4);
  if constexpr (Epilogue::kTensors) {
    if (leads) {
      Ring::Expect(kFirstTensorSlot + group, kHeight * kTileWidth * kRowBytes);
      LoadBox(kFirstTensorSlot + group, room, own.maps.tensors[0], Corner(p.tiling, tile),
              own.channel);
    }
    tensor_ring.Take();
  }
  const Pixel corner = Corner(p.tiling, tile);
  const int rows = tile < p.tiling.count ? p.height - corner.row : 0;
  const int columns = p.width - corner.column - lane % 4 * 2;
  Pack<T, 8> second[kHeight / 2];
  Each<kHeight / 2>([&](int pair) {
    float z[8];
    Each<8>([&](int i) { z[i] = sums[8 * pair + i]; });
    Epilogue::Inputs<8> inputs;
    if (Epilogue::kTensors) LoadFragments<true>(two_rows(pair), inputs.tensors[0].parts);
    const auto outputs = Epilogue::Apply(z, inputs, channels);
    StoreFragments<true>(two_rows(pair), Pack<T, 8>::From(outputs.results[0]).parts);
    second[pair] = Pack<T, 8>::From(outputs.results[Epilogue::kResults - 1]);
    Each<8 * Epilogue::kSums>([&](int n) {
      const int k = n / 8, i = n % 8;
      if (2 * pair + i / 4 < rows && i % 2 < columns) totals[k][i / 2 % 2] += outputs.terms[k][i];
    });
  });
  send(0);
  if constexpr (Epilogue::kResults == 2) {
    AwaitStores();
    SyncWarps(2 + group, 4);
    Each<kHeight / 2>([&](int pair) { StoreFragments<true>(two_rows(pair), second[pair].parts); });
    send(1);
  }
}

// Eight of a thread's sums are two pixels of one channel, two of another, and the same again.
__device__ __forceinline__ Epilogue::Channels<8> OwnChannels(const Parameters& p, int warp,
                                                             int sample) {
  const int64_t row = int64_t{Min(sample, p.samples - 1)} * p.channels;
  Epilogue::Channels<1> two[2];
  Each<2>([&](int i) {
    two[i] = p.epilogue.LoadChannels<1>(Min(FirstChannel(warp) + 8 * i, p.channels - 1), row);
  });
  Epilogue::Channels<8> eight;
  Each<8>([&](int i) {
    Each<Epilogue::kPrepared>([&](int k) { eight.values[i][k] = two[i / 2 % 2].values[0][k]; });
  });
  return eight;
}

// Writes them as the partial sum of this number, and starts again from zero.
__device__ __forceinline__ void StoreTotals(const Parameters& p, Totals& totals, int warp,
                                            int partial, int sample) {
  Each<2 * Epilogue::kSums>([&](int n) {
    float& total = totals[n / 2][n % 2];
    Each<2>([&](int i) { total += __shfl_xor_sync(~0u, total, 1 << i); });
    const int channel = FirstChannel(warp) + n % 2 * 8;
    const int64_t line = (int64_t{partial} * Epilogue::kSums + n / 2) * p.samples + sample;
    if (threadIdx.x % 4 == 0 && channel < p.channels && sample < p.samples) {
      p.sums[line * p.channels + channel] = total;
    }
    total = 0;
  });
}

__device__ __forceinline__ void Consume(const Parameters& p, int warp) {
  const int group = warp / 4;
  auto channels = OwnChannels(p, warp, 0);
  Totals totals = {};
  Ring tiles(0, kTileSlots), taps(kTileSlots, kTileSlots + kTapSlots);
  Ring tensor_ring(kFirstTensorSlot + group, kFirstTensorSlot + group + 1);
  int leaving = -1;  // The slot that the last results may still be in.
  bool must_release = group == 0;
  if (group == 1) SyncWarps(1, kWarps);
  ForEachPair(p, [&](int tile) {
    const int sample = Corner(p.tiling, tile + group).image;
    if constexpr (Epilogue::kBySample > 0) channels = OwnChannels(p, warp, sample);
    Sums<kTileWidth * kHeight> sums;
    Each<4 * kHeight>([&](int i) { sums.values[i] = 0; });
    int slot;
#pragma unroll 1
    for (int panel = 0; panel < p.panels; ++panel) {
      slot = tiles.Take();
      const uint32_t pixels = TileAt(slot, group);
      int previous;
      Each<9>([&](int tap) {
        const int current = taps.Take();
        const uint32_t shifted = pixels + tap / 3 * kHaloPitch + tap % 3 * kRowBytes;
        sums.Begin();
        Each<4>([&](int k) {
          sums.Add<T, kForward ? kRows : kColumns, kColumns>(
              {TapAt(current) + k * (kForward ? 16 * kRowBytes : 32)},
              {shifted + 32 * k, kHaloPitch});
        });
        sums.Commit();
        if (tap > 0) {
          sums.Await<1>();
          Ring::Free(previous);
        }
        if (tap == 1 && leaving >= 0) {
          AwaitStores();
          Ring::Free(leaving);
          leaving = -1;
        }
        if (tap == kLead && must_release) {
          ReleaseWarps(1, kWarps);
          must_release = false;
        }
        previous = current;
      });
      sums.Await();
      Ring::Free(previous);
      if (panel + 1 < p.panels) Ring::Free(slot);
    }
    StoreTile(p, sums.values, channels, totals, tensor_ring, TileAt(slot, group), tile + group,
              warp);
    const int of_sample = p.tiling.down.value * p.tiling.across.value;
    if (kBySample) StoreTotals(p, totals, warp, tile + group - sample * of_sample, sample);
    leaving = slot;
  });
  if (!kBySample) StoreTotals(p, totals, warp, 2 * blockIdx.y + group, 0);
  AwaitStores();
}

// After the warps that multiply, one loads the tiles and one the taps.
__global__ void __launch_bounds__(32 * (kWarps + 2), 1)
    Conv3x3Kernel(const __grid_constant__ Parameters p) {
  Ring::SetUp(kWarps);
  const int warp = OwnWarp();
  if (warp < kWarps) return Consume(p, warp);
  if (threadIdx.x == 32 * kWarps) LoadTiles(p);
  if (threadIdx.x == 32 * (kWarps + 1)) LoadTaps(p);
}

}  // namespace jaxdnn::cuda
