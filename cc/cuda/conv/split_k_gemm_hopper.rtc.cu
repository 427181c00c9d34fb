// The split-K GEMM on Hopper. Each of four warpgroups has a quarter of the tile. While the tensor
// cores work on one step's rows, all threads run the prologue on the next's, in shared memory.

#include "cuda/arch/wgmma.cuh"
#include "cuda/conv/split_k_gemm.cuh"

namespace jaxdnn::cuda {

constexpr int kPanelBytes = kStepRows * kRowBytes;
constexpr int kSlotBytes = 4 * kPanelBytes;  // Two panels of z, and two of x.

struct Tile {
  int x_left, z_left, x_panels, z_panels;
  bool diagonal;  // Whether x's panels are z's.

  __device__ explicit Tile(const Parameters& p)
      : x_left(blockIdx.x * kTileSide),
        z_left(blockIdx.y * kTileSide),
        x_panels(1 + (x_left + kPanelColumns < p.x_columns)),
        z_panels(1 + (z_left + kPanelColumns < p.z_columns)),
        diagonal(kGram && x_left == z_left) {}
};

__device__ __forceinline__ void Produce(const Parameters& p) {
  const Tile tile(p);
  const int x_panels = tile.diagonal ? 0 : tile.x_panels, lane = threadIdx.x % 32;
  Ring ring(0, kSlots);
  for (int top = blockIdx.z * kStepRows; top < p.rows; top += gridDim.z * kStepRows) {
    if (lane == 0) {
      const int slot = ring.Claim((tile.z_panels + x_panels) * kPanelBytes);
      const uint32_t at = SharedAddress() + kHeaderBytes + slot * kSlotBytes;
      for (int i = 0; i < tile.z_panels; ++i) {
        LoadBox(slot, at + i * kPanelBytes, p.dy, top, tile.z_left + i * kPanelColumns);
      }
      for (int i = 0; i < x_panels; ++i) {
        LoadBox(slot, at + (2 + i) * kPanelBytes, p.x, top, tile.x_left + i * kPanelColumns);
      }
    }
    __syncwarp();
    for (int64_t row = top + lane;
         Prologue::kReadsMask && row < Min<int64_t>(top + kStepRows, p.rows); row += 32) {
      PrefetchToL2(p.prologue.mask + row * (p.z_columns / 8) + tile.z_left / 8);
    }
  }
}

__device__ __forceinline__ void Consume(const Parameters& p, int warp) {
  const Tile tile(p);
  // In preparing a step, a thread has one vector of columns in rows `own_row` and 32 more.
  const int own_row = threadIdx.x / 16, vector = threadIdx.x % 16, lane = threadIdx.x % 32;
  const int own = vector / 8 * kPanelBytes + Swizzled(own_row, vector % 8);
  const int x_column = tile.x_left + 8 * vector, z_column = tile.z_left + 8 * vector;
  const bool has_z = z_column < p.z_columns, leads = blockIdx.x == 0;
  const bool transforms_x = kGram && !tile.diagonal && x_column < p.x_columns;
  const auto x_channels = p.prologue.LoadChannels<8>(transforms_x ? x_column : 0);
  const auto z_channels = p.prologue.LoadChannels<8>(has_z ? z_column : 0);

  const int x_panel = warp / 8, z_panel = warp / 4 % 2, stride = gridDim.z * kStepRows;
  const int pitch = p.z_columns / 8, rows = p.rows;
  int row = blockIdx.z * kStepRows + own_row;
  int64_t at = int64_t{row} * pitch + z_column / 8;  // In vectors of dz, and bytes of the mask.
  // The bits come two steps ahead.
  uint32_t bits[2] = {}, next_bits[2] = {};
  auto load_bits = [&](int ahead) {
    Each<2>([&](int i) {
      bits[i] = next_bits[i];
      const int gap = ahead * stride + 32 * i;
      if (Prologue::kReadsMask && has_z && row + gap < rows)
        next_bits[i] = p.prologue.mask[at + gap * pitch];
    });
  };
  load_bits(0);
  load_bits(1);

  Ring ring(0, kSlots);
  Sums<64> sums = {};
  float totals[8] = {};
#pragma unroll 1
  for (int top = blockIdx.z * kStepRows, previous = -1; top < rows; top += stride) {
    const int slot = ring.Take(), offset = kHeaderBytes + slot * kSlotBytes;
    Vector packs[2];
    Each<2>([&](int i) {
      if (row + 32 * i >= rows) return;
      Vector* z = reinterpret_cast<Vector*>(SharedMemory() + offset + own + 32 * i * kRowBytes);
      if (transforms_x) Transform(z + 2 * kPanelBytes / sizeof(Vector), 0, x_channels);
      if (has_z) packs[i] = Transform(z, bits[i], z_channels);
    });
    if (!Prologue::kIsIdentity) {
      PublishWrites();
      SyncConsumers();
    }
    sums.Await();
    if (previous >= 0) Ring::Free(previous);
    previous = slot;
    // A warpgroup whose panel lies beyond the array repeats another's work, and drops it.
    const uint32_t panels = SharedAddress() + offset;
    const uint32_t a =
        panels + (Min(x_panel, tile.x_panels - 1) + (tile.diagonal ? 0 : 2)) * kPanelBytes;
    const uint32_t b = panels + Min(z_panel, tile.z_panels - 1) * kPanelBytes;
    sums.Begin();
    Each<kStepRows / 16>(
        [&](int k) { sums.Add<T, kRows>({a + 16 * k * kRowBytes}, {b + 16 * k * kRowBytes}); });
    sums.Commit();

    Each<2>([&](int i) {
      if (row + 32 * i >= rows || !has_z || !leads) return;
      if (Prologue::kResults) Store(p.prologue.results[0] + 8 * (at + 32 * i * pitch), packs[i]);
      float values[8];
      packs[i].To(values);
      Each<8>([&](int j) { totals[j] += values[j]; });
    });
    load_bits(2);
    row += stride;
    at += stride * pitch;
  }
  sums.Await();

  Each<16>([&](int i) {
    const int x_at = tile.x_left + x_panel * 64 + warp % 4 * 16 + i % 2 * 8 + lane / 4;
    const int z_at = tile.z_left + z_panel * 64 + i / 2 * 8 + lane % 4 * 2;
    const float pair[] = {sums.values[2 * i], sums.values[2 * i + 1]};
    if (x_at < p.x_columns && z_at < p.z_columns) Store(Partial(p, x_at, z_at), pair);
  });
  if (!leads) return;
  float* table = reinterpret_cast<float*>(SharedMemory() + kHeaderBytes);
  SyncConsumers();
  Store(table + threadIdx.x * 8, totals);
  SyncConsumers();
  if (threadIdx.x >= Min(kTileSide, p.z_columns - tile.z_left)) return;
  float total = 0;
  Each<32>([&](int i) { total += table[i * kTileSide + threadIdx.x]; });
  *Partial(p, p.x_columns, tile.z_left + threadIdx.x) = total;
}

__global__ void __launch_bounds__(32 * (kConsumerWarps + 1), 1)
    SplitKGemmKernel(const __grid_constant__ Parameters p) {
  Ring::SetUp(kConsumerWarps);
  const int warp = OwnWarp();
  warp < kConsumerWarps ? Consume(p, warp) : Produce(p);
}

}  // namespace jaxdnn::cuda
