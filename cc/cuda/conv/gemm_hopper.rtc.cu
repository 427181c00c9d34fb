// epilogue([x, extra, extra] @ w.T) on Hopper, for an x of many rows: a 1x1 convolution.
//
// A block keeps to 128 columns and walks down the rows in tiles of 128. Each of its four warpgroups
// has a quarter of a tile. A shallow w stays in the first `kept` slots of shared memory.

#include "cuda/arch/mma.cuh"
#include "cuda/arch/wgmma.cuh"
#include "variant.cuh"

namespace jaxdnn::cuda {

constexpr int kSlotBytes = kTileSide * kRowBytes;

// After the kSlots of the ring, each result has two more for its way out.
__device__ __forceinline__ uint32_t SlotAt(int slot) {
  return SharedAddress() + kHeaderBytes + slot * kSlotBytes;
}

// After those comes a table of the epilogue's values by channel, with kTableWidth for each column.
__device__ __forceinline__ float* Table() {
  constexpr int kOffset = kHeaderBytes + (kSlots + 2 * Epilogue::kResults) * kSlotBytes;
  return reinterpret_cast<float*>(SharedMemory() + kOffset);
}

// The depth is taken a panel at a time: those of x, and twice those of extra. This calls
// f(step, the map of its source, the column there, that in w, the columns that are left).
template <typename F>
__device__ __forceinline__ void ForEachStep(const Parameters& p, F f) {
  int column = 0, first = 0, width = p.x_depth;
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step) {
    f(step, step < p.x_steps ? p.x : p.extra, column, first + column, width - column);
    if ((column += kPanelColumns) < width) continue;
    first += width;
    column = 0;
    width = p.extra_depth;
  }
}

__device__ __forceinline__ void Produce(const Parameters& p) {
  const int left = blockIdx.x * kTileSide;
  Ring kept(0, p.kept), ring(p.kept, kSlots);
  auto load = [](Ring& from, const TensorMap& map, int row, int column) {
    const int slot = from.Claim(kSlotBytes);
    LoadBox(slot, SlotAt(slot), map, row, column);
  };
  ForEachStep(p, [&](int, const TensorMap&, int, int in_w, int) {
    if (p.kept) load(kept, p.w, left, in_w);
  });
  for (int top = blockIdx.y * kTileSide; top < p.rows; top += gridDim.y * kTileSide) {
    ForEachStep(p, [&](int, const TensorMap& source, int column, int in_w, int) {
      load(ring, source, top, column);
      if (!p.kept) load(ring, p.w, left, in_w);
    });
    Each<Epilogue::kTensors>([&](int k) {
      load(ring, p.tensors[k], top, left);
      if (left + kPanelColumns < p.columns) load(ring, p.tensors[k], top, left + kPanelColumns);
    });
  }
}

// words[2 * i + r] has a lane's two bits of each byte, for its row r and the columns 32 * i on. So
// a quad of lanes has two rows of 64 bits, and each lane stores one word of them.
__device__ __forceinline__ void StoreMask(const Parameters& p, const uint32_t (&words)[4], int top,
                                          int left) {
  const int lane = threadIdx.x % 32, pitch = p.columns / 8, shift = lane % 4 * 2;
  auto trade = [&](uint32_t low, uint32_t high, int bit) {
    return (lane & bit ? high : low) | __shfl_xor_sync(~0u, lane & bit ? low : high, bit);
  };
  auto both_rows = [&](int i) {
    return trade(words[2 * i] << shift, words[2 * i + 1] << shift, 1);
  };
  const uint32_t first = both_rows(0), word = trade(first, both_rows(1), 2);
  const int row = top + lane / 4 + lane % 2 * 8, byte = left / 8 + (lane & 2) * 2;
  if (row >= p.rows || byte >= pitch) return;
  uint8_t* to = p.epilogue.mask + int64_t{row} * pitch + byte;
  if (pitch % 4 == 0) {
    *reinterpret_cast<uint32_t*>(to) = word;
  } else {
    Each<4>([&](int i) {
      if (byte + i < pitch) to[i] = word >> 8 * i;
    });
  }
}

// Eight of a thread's sums are two columns of two rows, and the same eight columns further on.
__device__ __forceinline__ Epilogue::Channels<8> ChannelsFrom(int column) {
  Epilogue::Channels<8> channels;
  Each<(Epilogue::kPrepared ? 2 : 0)>([&](int half) {
    float pair[2 * kTableWidth];
    Load(Table() + (column + 8 * half) * kTableWidth, pair);
    Each<4>([&](int i) {
      Each<Epilogue::kPrepared>(
          [&](int k) { channels.values[4 * half + i][k] = pair[i % 2 * kTableWidth + k]; });
    });
  });
  return channels;
}

__device__ __forceinline__ void Consume(const Parameters& p, int warp, int panels) {
  const int lane = threadIdx.x % 32, panel = warp / 8, warp_top = warp % 8 * 16;
  const int left = blockIdx.x * kTileSide + panel * kPanelColumns;
  // Where this lane's row of the fragments for columns 16 * i on lies in a panel.
  const int first_fragment = Swizzled(warp_top + lane % 16, lane / 16);
  auto fragment = [&](int i) { return first_fragment ^ 32 * i; };
  auto way_out = [&](int result) { return SlotAt(kSlots + 2 * result + panel); };

  Ring kept(0, p.kept), ring(p.kept, kSlots);
  for (int step = 0; step < p.kept; ++step) kept.Take();
  for (int top = blockIdx.y * kTileSide; top < p.rows; top += gridDim.y * kTileSide) {
    Sums<64> sums = {};
    ForEachStep(p, [&](int step, const TensorMap&, int, int, int depth) {
      const int a = ring.Take(), b = p.kept ? step : ring.Take();
      const uint32_t rows = SlotAt(a) + warp_top / 64 * 64 * kRowBytes;
      const uint32_t columns = SlotAt(b) + panel * 64 * kRowBytes;
      auto multiply = [&](auto slices) {
        sums.Begin();
        Each<slices.value>(
            [&](int k) { sums.Add<T, kColumns>({rows + 32 * k}, {columns + 32 * k}); });
        sums.Commit();
        sums.Await();
      };
      depth > 32 ? multiply(Constant<4>()) : multiply(Constant<2>());
      Ring::Free(a);
      if (!p.kept) Ring::Free(b);
    });

    Epilogue::Inputs<8> inputs[4];
    Each<Epilogue::kTensors>([&](int k) {
      for (int each = 0; each < panels; ++each) {
        const int slot = ring.Take();
        if (each == panel) {
          Each<4>([&](int i) {
            LoadFragments<false>(SlotAt(slot) + fragment(i), inputs[i].tensors[k].parts);
          });
          PublishWrites();  // Or TMA could fill the slot again before those loads have run.
        }
        Ring::Free(slot);
      }
    });
    Pack<T, 8> results[Epilogue::kResults][4];
    uint32_t words[4] = {};
    Each<4>([&](int i) {
      float z[8];
      Each<8>([&](int j) { z[j] = sums.values[8 * i + j]; });
      const int column = panel * kPanelColumns + 16 * i + lane % 4 * 2;
      const auto outputs = Epilogue::Apply(z, inputs[i], ChannelsFrom(column));
      Each<Epilogue::kResults>(
          [&](int k) { results[k][i] = Pack<T, 8>::From(outputs.results[k]); });
      Each<8 * Epilogue::kWritesMask>([&](int j) {
        if (outputs.bits[j]) words[i / 2 * 2 + j / 2 % 2] |= 1 << (i % 2 * 16 + j / 4 * 8 + j % 2);
      });
    });

    if (lane == 0) AwaitStores();
    __syncwarp();
    Each<Epilogue::kResults>([&](int k) {
      Each<4>([&](int i) { StoreFragments<false>(way_out(k) + fragment(i), results[k][i].parts); });
    });
    PublishWrites();
    __syncwarp();
    Each<Epilogue::kResults>([&](int k) {
      if (lane == 0)
        StoreBox(way_out(k) + warp_top * kRowBytes, p.results[k], top + warp_top, left);
    });
    if (Epilogue::kWritesMask) StoreMask(p, words, top + warp_top, left);
  }
  if (lane == 0) AwaitStores();
}

__global__ void __launch_bounds__(32 * (kConsumerWarps + 1), 1)
    GemmKernel(const __grid_constant__ Parameters p) {
  if (threadIdx.x < kTileSide) {
    const int column = Min<int>(blockIdx.x * kTileSide + threadIdx.x, p.columns - 1);
    const auto own = p.epilogue.LoadChannels<1>(column);
    Each<Epilogue::kPrepared>(
        [&](int k) { Table()[threadIdx.x * kTableWidth + k] = own.values[0][k]; });
  }
  const int panels = 1 + (blockIdx.x * kTileSide + kPanelColumns < p.columns);
  Ring::SetUp(8 * panels);
  const int warp = OwnWarp();
  if (warp < 8 * panels) return Consume(p, warp, panels);
  if (threadIdx.x == 32 * kConsumerWarps) Produce(p);
}

}  // namespace jaxdnn::cuda
