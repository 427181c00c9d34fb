// The tall product on Hopper. A block keeps to 128 columns and walks down the rows in tiles of 128.
// Each of its four warpgroups has a quarter of a tile. A shallow w stays in shared memory.

#include "cuda/tall_product.cuh"
#include "cuda/tensor_cores.cuh"
#include "cuda/warpgroup_sums.cuh"

namespace jaxdnn::cuda {
namespace hopper {
namespace {

constexpr int kTileSide = 128;
constexpr int kSlotBytes = kTileSide * kRowBytes;
constexpr int kSlots = 12;  // After them, two more take the results on their way out.
constexpr int kMostKeptSteps = 6;

struct Maps {
  CUtensorMap x, extra, w, residual, y;
};

// The depth is taken a panel at a time: those of x, and twice those of extra.
struct Steps {
  int of_x, of_extra, count, kept;
};

#ifdef JAXDNN_COMPILING_HOPPER

__device__ __forceinline__ uint32_t SlotAt(int slot) {
  return SharedAddress() + kHeaderBytes + slot * kSlotBytes;
}

// Calls f(step, the map of its source, the column there, that in w, the columns that are left).
template <typename T, typename F>
__device__ __forceinline__ void ForEachStep(const TallProblem<T>& p, const Maps& maps,
                                            const Steps& steps, F f) {
  int column = 0, first = 0, width = 8 * p.x_vectors;
#pragma unroll 1
  for (int step = 0; step < steps.count; ++step) {
    f(step, step < steps.of_x ? maps.x : maps.extra, column, first + column, width - column);
    if ((column += kPanelColumns) >= width) first += width, column = 0, width = 8 * p.extra_vectors;
  }
}

template <typename T>
__device__ __forceinline__ void Produce(const TallProblem<T>& p, const Maps& maps,
                                        const Steps& steps) {
  const int left = blockIdx.x * kTileSide;
  Ring kept(0, steps.kept), ring(steps.kept, kSlots);
  auto load = [](Ring& from, const CUtensorMap& map, int row, int column) {
    const int slot = from.Claim(kSlotBytes);
    Ring::Load(slot, SlotAt(slot), map, row, column);
  };
  ForEachStep(p, maps, steps, [&](int, const CUtensorMap&, int, int in_w, int) {
    if (steps.kept) load(kept, maps.w, left, in_w);
  });
  for (int top = blockIdx.y * kTileSide; top < p.rows; top += gridDim.y * kTileSide) {
    ForEachStep(p, maps, steps, [&](int, const CUtensorMap& source, int column, int in_w, int) {
      load(ring, source, top, column);
      if (!steps.kept) load(ring, maps.w, left, in_w);
    });
    if (!p.residual) continue;
    load(ring, maps.residual, top, left);
    if (left + kPanelColumns < p.columns) load(ring, maps.residual, top, left + kPanelColumns);
  }
}

// The gains and biases of columns 2 * i and 2 * i + 1 of the tile.
__device__ __forceinline__ float4* Factors() {
  return reinterpret_cast<float4*>(SharedMemory() + kHeaderBytes / 2);
}

// pairs[2 * j + i] is of columns 8 * j on, and of the lane's row i. So a quad of lanes has two rows
// of 64 bits, and each lane stores one word of them.
template <typename T>
__device__ __forceinline__ void StoreMask(const TallProblem<T>& p, const Pair<T> (&pairs)[16],
                                          int top, int left) {
  const int lane = threadIdx.x % 32, pitch = p.columns / 8;
  const Pair<T> zero = BitCast<Pair<T>>(0), ceiling(T(p.Ceiling()), T(p.Ceiling()));
  uint32_t words[4];  // Of both rows, and then the same for the next 32 columns.
  Each<4>([&](int w) {
    uint32_t marks[4];
    Each<4>([&](int j) {
      const Pair<T> pair = pairs[w / 2 * 8 + 2 * j + w % 2];
      marks[j] = __hgt2_mask(pair, zero) & __hneu2_mask(pair, ceiling);
    });
    const uint32_t low = __byte_perm(marks[0], marks[1], 0x6240),
                   high = __byte_perm(marks[2], marks[3], 0x6240);
    const uint32_t even = 0x01010101u << lane % 4 * 2;
    words[w] =
        (__byte_perm(low, high, 0x5410) & even) | (__byte_perm(low, high, 0x7632) & even << 1);
  });
  auto trade = [&](uint32_t low, uint32_t high, int bit) {
    return (lane & bit ? high : low) | __shfl_xor_sync(~0u, lane & bit ? low : high, bit);
  };
  const uint32_t word = trade(trade(words[0], words[1], 1), trade(words[2], words[3], 1), 2);
  const int row = top + lane / 4 + lane % 2 * 8, byte = left / 8 + (lane & 2) * 2;
  if (row >= p.rows || byte >= pitch) return;
  uint8_t* to = p.mask + int64_t{row} * pitch + byte;
  if (pitch % 4 == 0) {
    *reinterpret_cast<uint32_t*>(to) = word;
  } else {
    Each<4>([&](int i) {
      if (byte + i < pitch) to[i] = word >> 8 * i;
    });
  }
}

template <typename T>
__device__ __forceinline__ void Consume(const TallProblem<T>& p, const Maps& maps,
                                        const Steps& steps, int warp, int panels) {
  const int lane = threadIdx.x % 32, panel = warp / 8, warp_top = warp % 8 * 16;
  const int left = blockIdx.x * kTileSide + panel * kPanelColumns;
  // Where this lane's row of the fragments for columns 16 * i on lies in a panel.
  const int first_fragment = Swizzled(warp_top + lane % 16, lane / 16);
  auto fragment = [&](int i) { return first_fragment ^ 32 * i; };

  Ring kept(0, steps.kept), ring(steps.kept, kSlots);
  for (int step = 0; step < steps.kept; ++step) kept.Take();
  for (int top = blockIdx.y * kTileSide; top < p.rows; top += gridDim.y * kTileSide) {
    Sums<64> sums = {};
    ForEachStep(p, maps, steps, [&](int step, const CUtensorMap&, int, int, int depth) {
      const int a = ring.Take(), b = steps.kept ? step : ring.Take();
      const uint32_t rows = SlotAt(a) + warp_top / 64 * 64 * kRowBytes;
      const uint32_t columns = SlotAt(b) + panel * 64 * kRowBytes;
      auto multiply = [&](auto slices) {
        sums.Begin();
        Each<slices.value>(
            [&](int k) { sums.Add<T, kColumns>({rows + 32 * k}, {columns + 32 * k}); });
        sums.Commit(), sums.Await();
      };
      depth > 32 ? multiply(Constant<4>()) : multiply(Constant<2>());
      Ring::Free(a);
      if (!steps.kept) Ring::Free(b);
    });

    float (&z)[32] = sums.values;
    Each<16>([&](int i) {
      const float4 factors = Factors()[panel * 32 + i / 2 * 4 + lane % 4];
      z[2 * i] = fma(z[2 * i], factors.x, factors.y),
            z[2 * i + 1] = fma(z[2 * i + 1], factors.z, factors.w);
    });
    for (int each = 0; p.residual && each < panels; ++each) {
      const int slot = ring.Take();
      if (each == panel) {
        Each<4>([&](int i) {
          Pack<T, 8> pack;
          float residual[8];
          LoadFragments<false>(SharedMemory() + kHeaderBytes + slot * kSlotBytes + fragment(i),
                               pack.parts);
          pack.To(residual);
          Each<8>([&](int j) { z[8 * i + j] += residual[j]; });
        });
      }
      Ring::Free(slot);
    }
    // A ReLU commutes with the rounding, and costs half as much after it.
    const Activation::Kind kind = p.activation.kind;
    if (kind > Activation::kClippedRelu) p.activation.Apply(z);
    Pair<T> pairs[16];
    Each<16>([&](int i) {
      const float values[] = {z[2 * i], z[2 * i + 1]};
      pairs[i] = BitCast<Pair<T>>(Pack<T, 2>::From(values));
    });
    if (kind == Activation::kRelu || kind == Activation::kClippedRelu) {
      Each<16>([&](int i) { pairs[i] = __hmax2_nan(pairs[i], BitCast<Pair<T>>(0)); });
    }
    if (kind == Activation::kClippedRelu) {
      const Pair<T> ceiling(T(p.Ceiling()), T(p.Ceiling()));
      Each<16>([&](int i) { pairs[i] = __hmin2_nan(pairs[i], ceiling); });
    }
    if (lane == 0) AwaitStores();
    __syncwarp();
    Each<4>([&](int i) {
      uint32_t words[4];
      Each<4>([&](int j) { words[j] = BitCast<uint32_t>(pairs[4 * i + j]); });
      StoreFragments<false>(SlotAt(kSlots + panel) + fragment(i), words);
    });
    PublishWrites();
    __syncwarp();
    if (lane == 0)
      StoreBox(SlotAt(kSlots + panel) + warp_top * kRowBytes, maps.y, top + warp_top, left);
    if (p.mask) StoreMask(p, pairs, top + warp_top, left);
  }
  if (lane == 0) AwaitStores();
}

#endif

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    TallProductKernel(const __grid_constant__ TallProblem<T> p, const __grid_constant__ Maps maps,
                      const __grid_constant__ Steps steps) {
#ifdef JAXDNN_COMPILING_HOPPER
  if (const int column = blockIdx.x * kTileSide + threadIdx.x; threadIdx.x < kTileSide) {
    reinterpret_cast<float2*>(Factors())[threadIdx.x] = {
        p.gain && column < p.columns ? p.gain[column] : 1,
        p.bias && column < p.columns ? p.bias[column] : 0};
  }
  const int panels = 1 + (blockIdx.x * kTileSide + kPanelColumns < p.columns);
  Ring::SetUp(8 * panels);
  // The shuffle tells the compiler that this is the same for the whole warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 8 * panels) return Consume(p, maps, steps, warp, panels);
  if (threadIdx.x == 32 * kConsumerWarps) Produce(p, maps, steps);
#endif
}

}  // namespace
}  // namespace hopper

template <typename T>
void TallProductOnHopper(const Call& call, const TallProblem<T>& p) {
  using namespace hopper;
  const Maps maps = {MapMatrix(p.x, p.rows, 8 * p.x_vectors, kTileSide),
                     MapMatrix(p.extra, p.rows, 8 * p.extra_vectors, kTileSide),
                     MapMatrix(p.w, p.columns, 8 * p.vectors, kTileSide),
                     MapMatrix(p.residual, p.rows, p.columns, kTileSide),
                     MapMatrix(p.y, p.rows, p.columns, 16)};
  Steps steps = {CeilDiv(p.x_vectors, 8), CeilDiv(p.extra_vectors, 8)};
  steps.count = steps.of_x + 2 * steps.of_extra;
  steps.kept = steps.count <= kMostKeptSteps ? steps.count : 0;
  const int tiles = CeilDiv(p.columns, kTileSide);
  const int64_t resident = Max(CurrentDevice().multiprocessors / tiles, 1);
  const dim3 blocks(tiles, Min(CeilDiv(p.rows, kTileSide), resident));
  Launch(call, TallProductKernel<T>, {blocks, kThreads, kHeaderBytes + (kSlots + 2) * kSlotBytes},
         p, maps, steps);
}

template void TallProductOnHopper(const Call&, const TallProblem<__half>&);
template void TallProductOnHopper(const Call&, const TallProblem<__nv_bfloat16>&);

}  // namespace jaxdnn::cuda
