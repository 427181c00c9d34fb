// The cross product on Hopper. Each of four warpgroups has a quarter of the tile. While the tensor
// cores work on one step's rows, all threads mask or shift the next's in shared memory.

#include "cuda/cross_product.cuh"
#include "cuda/tensor_cores.cuh"
#include "cuda/warpgroup_sums.cuh"

namespace jaxdnn::cuda {
namespace hopper {
namespace {

constexpr int kStepRows = 64;
constexpr int kPanelBytes = kStepRows * kRowBytes;
constexpr int kSlotBytes = 4 * kPanelBytes;  // Two panels of z, and two of x.
constexpr int kSlots = 7;

#ifdef JAXDNN_COMPILING_HOPPER

struct Tile {
  int x_left, z_left, x_panels, z_panels;
  bool diagonal;  // Whether x's panels are z's.

  __device__ explicit Tile(const CrossProblem& p)
      : x_left(blockIdx.x * kCrossTileSide),
        z_left(blockIdx.y * kCrossTileSide),
        x_panels(1 + (x_left + kPanelColumns < p.x.columns)),
        z_panels(1 + (z_left + kPanelColumns < p.z.columns)),
        diagonal(p.shift && x_left == z_left) {}
};

__device__ __forceinline__ void Produce(const CrossProblem& p, const CUtensorMap& x,
                                        const CUtensorMap& z) {
  const Tile tile(p);
  const int x_panels = tile.diagonal ? 0 : tile.x_panels, lane = threadIdx.x % 32;
  Ring ring(0, kSlots);
  for (int top = blockIdx.z * kStepRows; top < p.rows; top += gridDim.z * kStepRows) {
    if (lane == 0) {
      const int slot = ring.Claim((tile.z_panels + x_panels) * kPanelBytes);
      const uint32_t at = SharedAddress() + kHeaderBytes + slot * kSlotBytes;
      for (int i = 0; i < tile.z_panels; ++i) {
        Ring::Load(slot, at + i * kPanelBytes, z, top, tile.z_left + i * kPanelColumns);
      }
      for (int i = 0; i < x_panels; ++i) {
        Ring::Load(slot, at + (2 + i) * kPanelBytes, x, top, tile.x_left + i * kPanelColumns);
      }
    }
    __syncwarp();
    for (int64_t row = top + lane; p.mask && row < Min<int64_t>(top + kStepRows, p.rows);
         row += 32) {
      PrefetchToL2(p.mask + row * (p.z.columns / 8) + tile.z_left / 8);
    }
  }
}

template <bool kOwn>
__device__ __forceinline__ void Consume(const CrossProblem& p, int warp) {
  const Tile tile(p);
  // In preparing a step, a thread has one vector of columns in rows `own_row` and 32 more.
  const int own_row = threadIdx.x / 16, vector = threadIdx.x % 16, lane = threadIdx.x % 32;
  const int own = vector / 8 * kPanelBytes + Swizzled(own_row, vector % 8);
  const int x_column = tile.x_left + 8 * vector, z_column = tile.z_left + 8 * vector;
  const bool has_z = z_column < p.z.columns, leads = blockIdx.x == 0, gates = !kOwn && p.mask;
  const bool shifts_x = kOwn && !tile.diagonal && x_column < p.x.columns;
  CrossPack x_shift = {}, z_shift = {};
  if (shifts_x) x_shift = *Packs<8>(p.shift + x_column);
  if (kOwn && has_z) z_shift = *Packs<8>(p.shift + z_column);

  const int x_panel = warp / 8, z_panel = warp / 4 % 2, stride = gridDim.z * kStepRows;
  const int pitch = p.z.columns / 8, rows = p.rows;
  int row = blockIdx.z * kStepRows + own_row;
  int64_t at = int64_t{row} * pitch + z_column / 8;  // In vectors of dz, and bytes of the mask.
  // The bits come two steps ahead.
  uint32_t bits[2] = {}, next_bits[2] = {};
  auto load_bits = [&](int ahead) {
    Each<2>([&](int i) {
      bits[i] = next_bits[i];
      const int gap = ahead * stride + 32 * i;
      if (gates && has_z && row + gap < rows) next_bits[i] = p.mask[at + gap * pitch];
    });
  };
  load_bits(0), load_bits(1);

  Ring ring(0, kSlots);
  Sums<64> sums = {};
  float totals[8] = {};
#pragma unroll 1
  for (int top = blockIdx.z * kStepRows, previous = -1; top < rows; top += stride) {
    const int slot = ring.Take(), offset = kHeaderBytes + slot * kSlotBytes;
    CrossPack packs[2];
    Each<2>([&](int i) {
      if (row + 32 * i >= rows) return;
      CrossPack* z =
          reinterpret_cast<CrossPack*>(SharedMemory() + offset + own + 32 * i * kRowBytes);
      CrossPack* x = z + 2 * kPanelBytes / sizeof(CrossPack);
      if (shifts_x) *x = Minus(*x, x_shift);
      if (!has_z) return;
      CrossPack& pack = packs[i] = *z;
      if (kOwn) *z = pack = Minus(pack, z_shift);
      if (gates) Gate(bits[i], pack.parts), *z = pack;
    });
    if (kOwn || gates) PublishWrites(), SyncConsumers();
    sums.Await();
    if (previous >= 0) Ring::Free(previous);
    previous = slot;
    // A warpgroup whose panel lies beyond the array repeats another's work, and drops it.
    const uint32_t panels = SharedAddress() + offset;
    const uint32_t a =
        panels + (Min(x_panel, tile.x_panels - 1) + (tile.diagonal ? 0 : 2)) * kPanelBytes;
    const uint32_t b = panels + Min(z_panel, tile.z_panels - 1) * kPanelBytes;
    sums.Begin();
    Each<kStepRows / 16>([&](int k) {
      sums.Add<CrossProblem::T, kRows>({a + 16 * k * kRowBytes}, {b + 16 * k * kRowBytes});
    });
    sums.Commit();

    Each<2>([&](int i) {
      if (row + 32 * i >= rows || !has_z || !leads) return;
      if (!kOwn && p.dz) Store(p.dz + 8 * (at + 32 * i * pitch), packs[i]);
      float values[8];
      packs[i].To(values);
      Each<8>([&](int j) { totals[j] += values[j]; });
    });
    load_bits(2);
    row += stride, at += stride * pitch;
  }
  sums.Await();

  Each<16>([&](int i) {
    const int x_at = tile.x_left + x_panel * 64 + warp % 4 * 16 + i % 2 * 8 + lane / 4;
    const int z_at = tile.z_left + z_panel * 64 + i / 2 * 8 + lane % 4 * 2;
    const float pair[] = {sums.values[2 * i], sums.values[2 * i + 1]};
    if (x_at < p.x.columns && z_at < p.z.columns) Store(p.Partial(x_at, z_at), pair);
  });
  if (!leads) return;
  float* table = reinterpret_cast<float*>(SharedMemory() + kHeaderBytes);
  SyncConsumers();
  Store(table + threadIdx.x * 8, totals);
  SyncConsumers();
  if (threadIdx.x >= Min(kCrossTileSide, p.z.columns - tile.z_left)) return;
  float total = 0;
  Each<32>([&](int i) { total += table[i * kCrossTileSide + threadIdx.x]; });
  *p.Partial(p.x.columns, tile.z_left + threadIdx.x) = total;
}

#endif

template <bool kOwn>
__global__ void __launch_bounds__(kThreads, 1)
    CrossProductKernel(const __grid_constant__ CrossProblem p,
                       const __grid_constant__ CUtensorMap x,
                       const __grid_constant__ CUtensorMap z) {
#ifdef JAXDNN_COMPILING_HOPPER
  Ring::SetUp(kConsumerWarps);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  warp < kConsumerWarps ? Consume<kOwn>(p, warp) : Produce(p, x, z);
#endif
}

}  // namespace
}  // namespace hopper

void CrossProductOnHopper(const Call& call, const CrossProblem& p, dim3 blocks) {
  using namespace hopper;
  Launch(call, p.shift ? CrossProductKernel<true> : CrossProductKernel<false>,
         {blocks, kThreads, kHeaderBytes + kSlots * kSlotBytes}, p,
         MapMatrix(p.x.data, p.rows, p.x.columns, kStepRows),
         MapMatrix(p.z.data, p.rows, p.z.columns, kStepRows));
}

}  // namespace jaxdnn::cuda
