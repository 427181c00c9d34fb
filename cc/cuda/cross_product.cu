// The cross product on any card.

#include "cuda/cross_product.cuh"
#include "cuda/intrinsics.cuh"
#include "cuda/partials.h"
#include "cuda/targets.h"
#include "cuda/tensor_cores.cuh"

namespace jaxdnn::cuda {
namespace {

using T = CrossProblem::T;

constexpr int kThreads = 256;
constexpr int kVector = 8;
constexpr int kStepRows = 32;
constexpr int kStages = 6;
constexpr int kRowBytes = kCrossTileSide * sizeof(T);
constexpr int kHalfBytes = kStepRows * kRowBytes;  // A stage holds rows of z, and then of x.

using P = CrossPack;
using Side = CrossProblem::Side;

__device__ __forceinline__ int Swizzled(int row, int vector) {
  return row * kRowBytes + (vector ^ (row & 7)) * 16;
}

// A thread's part in loading one side: a vector of columns, in two rows of each step.
struct Loader {
  int left, width, column;
  bool active;

  __device__ Loader(const Side& side, int tile)
      : left(tile * kCrossTileSide),
        width(Min(kCrossTileSide, side.columns - left)),
        column(left + threadIdx.x % 16 * kVector),
        active(column < left + width) {}

  __device__ void Fetch(const Side& side, char* own, int64_t row, int64_t rows) const {
    const T* from = side.data + row * side.columns + column;
    Each<2>([&](int i) {
      if (!active) return;
      CopyOrClearAsync(own + 16 * i * kRowBytes, from + 16 * i * side.columns, row + 16 * i < rows);
    });
  }
};

// A warp has every second strip of 16 columns of x, and 32 columns of z.
template <bool kOwn>
__global__ void __launch_bounds__(kThreads, 2)
    CrossProductKernel(const __grid_constant__ CrossProblem p) {
  const Loader xs(p.x, blockIdx.x), zs(p.z, blockIdx.y);
  const bool diagonal = kOwn && blockIdx.x == blockIdx.y, leads = blockIdx.x == 0;
  const int lane = threadIdx.x % 32, warp_x = threadIdx.x / 128, warp_z = threadIdx.x / 32 % 4 * 32;
  const int own_row = threadIdx.x / 16, own = Swizzled(own_row, threadIdx.x % 16);
  const int stride = gridDim.z * kStepRows;
  auto stage_at = [](int slot) { return SharedMemory() + slot * 2 * kHalfBytes; };
  auto mask_at = [&](int64_t row) {
    return p.mask + row * (p.z.columns / kVector) + zs.column / kVector;
  };

  auto fetch = [&](int slot, int64_t top) {
    if (top < p.rows) {
      zs.Fetch(p.z, stage_at(slot) + own, top + own_row, p.rows);
      if (!diagonal) xs.Fetch(p.x, stage_at(slot) + kHalfBytes + own, top + own_row, p.rows);
    }
    if (!kOwn && p.mask && threadIdx.x < kStepRows && top + threadIdx.x < p.rows) {
      PrefetchToL2(p.mask + (top + threadIdx.x) * (p.z.columns / kVector) + zs.left / kVector);
    }
    EndCopyBatch();
  };
  uint32_t bits[2] = {};
  auto load_bits = [&](int64_t top) {
    Each<2>([&](int i) {
      const int64_t row = top + own_row + 16 * i;
      if (!kOwn && p.mask && zs.active && row < p.rows) bits[i] = *mask_at(row);
    });
  };
  const int64_t first = blockIdx.z * kStepRows;
#pragma unroll 1
  for (int slot = 0; slot < kStages - 1; ++slot) fetch(slot, first + slot * stride);
  load_bits(first);
  P x_shift = {}, z_shift = {};
  if (kOwn && xs.active) x_shift = *Packs<kVector>(p.shift + xs.column);
  if (kOwn && zs.active) z_shift = *Packs<kVector>(p.shift + zs.column);

  float sums[4][4][4] = {}, totals[kVector] = {};
  int slot = 0;
#pragma unroll 1
  for (int64_t top = first; top < p.rows; top += stride, slot = (slot + 1) % kStages) {
    char* stage = stage_at(slot);
    AwaitCopies<kStages - 2>();
    // A thread changes only what it copied itself, which needs no barrier.
    Each<2>([&](int i) {
      const int64_t row = top + own_row + 16 * i;
      if (row >= p.rows) return;
      P* z = reinterpret_cast<P*>(stage + own + 16 * i * kRowBytes);
      P* x = z + kHalfBytes / sizeof(P);
      if (kOwn && !diagonal && xs.active) *x = Minus(*x, x_shift);
      if (!zs.active) return;
      P pack = *z;
      if (kOwn) *z = pack = Minus(pack, z_shift);
      if (!kOwn && p.mask) Gate(bits[i], pack.parts), *z = pack;
      if (!leads) return;
      if (!kOwn && p.dz) Store(p.dz + row * p.z.columns + zs.column, pack);
      float values[kVector];
      pack.To(values);
      Each<kVector>([&](int j) { totals[j] += values[j]; });
    });
    load_bits(top + stride);
    __syncthreads();
    fetch((slot + kStages - 1) % kStages, top + (kStages - 1) * stride);

    if (warp_z >= zs.width || 16 * warp_x >= xs.width) continue;
    const char* x_stage = stage + (diagonal ? 0 : kHalfBytes);
    Each<kStepRows / 16>([&](int k) {
      uint32_t a[4], b[2][4];
      Each<2>([&](int j) {
        LoadFragments<true>(stage + Swizzled(16 * k + lane % 16, warp_z / 8 + 2 * j + lane / 16),
                            b[j]);
      });
      Each<4>([&](int i) {
        const int strip = 2 * i + warp_x, row = 16 * k + lane / 16 * 8 + lane % 8;
        if (16 * strip >= xs.width) return;
        LoadFragments<true>(x_stage + Swizzled(row, 2 * strip + lane / 8 % 2), a);
        Each<4>([&](int j) { MultiplyAdd<T>(a, b[j / 2] + j % 2 * 2, sums[i][j]); });
      });
    });
  }

  Each<8>([&](int i) {
    const int row = 16 * (i / 2 * 2 + warp_x) + i % 2 * 8 + lane / 4;
    Each<4>([&](int j) {
      const int column = warp_z + 8 * j + lane % 4 * 2;
      const float pair[] = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
      if (row < xs.width && column < zs.width) {
        Store(p.Partial(xs.left + row, zs.left + column), pair);
      }
    });
  });
  if (!leads) return;
  float* table = reinterpret_cast<float*>(SharedMemory());
  __syncthreads();
  Store(table + threadIdx.x * kVector, totals);
  __syncthreads();
  if (threadIdx.x >= zs.width) return;
  float total = 0;
  Each<kThreads / 16>([&](int row) { total += table[row * kCrossTileSide + threadIdx.x]; });
  *p.Partial(p.x.columns, zs.left + threadIdx.x) = total;
}

Side ReadSide(const Buffer& buffer, int64_t group) {
  const int64_t columns = buffer.shape[1];
  Require(buffer.type == DType::kBF16 && columns % kVector == 0 && columns > 0 && columns < 1 << 15,
          buffer.name, " must be bfloat16, with a multiple of 8 columns below 32768");
  return {static_cast<T*>(buffer.group(group)), static_cast<int>(columns)};
}

}  // namespace

void CrossProduct(const Call& call) {
  const Buffer &x = call.Get("x", 2), &z = call.Has("dy") ? call.Get("dy", 2) : x;
  Require(z.shape[0] == x.shape[0] && call.Aligned(), "it takes aligned buffers with equal rows");
  for (int64_t group = 0; group < call.groups; ++group) {
    CrossProblem p = {ReadSide(x, group), ReadSide(z, group)};
    p.rows = x.shape[0], p.partials = static_cast<float*>(call.workspace);
    if (!call.Has("dy")) {
      p.shift = static_cast<T*>(call.Get("shift", x.type, {p.x.columns}).group(group));
    } else if (call.Has("mask")) {
      const Buffer& mask = call.Get("mask", DType::kU8, {p.rows, p.z.columns / kVector});
      p.mask = static_cast<uint8_t*>(mask.group(group));
      if (call.Has("dz")) p.dz = static_cast<T*>(call.Get("dz", z.type, z.shape).group(group));
    }
    const Buffer& product = call.Get("product", DType::kF32, {p.x.columns + 1, p.z.columns});
    const int64_t room = call.workspace_bytes / product.bytes();
    Require(room > 0, "the workspace is too small");
    dim3 blocks(CeilDiv(p.x.columns, kCrossTileSide), CeilDiv(p.z.columns, kCrossTileSide));
    const bool on_hopper = CurrentDevice().features.wgmma && p.rows > 0 && p.rows < 1 << 30;
    const int64_t resident =
        (on_hopper ? 1 : 2) * CurrentDevice().multiprocessors / (blocks.x * blocks.y);
    blocks.z = Clamp<int64_t>(Min(resident, p.rows / (8 * kStepRows)), 1, room);
    if (on_hopper) {
      CrossProductOnHopper(call, p, blocks);
    } else {
      Launch(call, p.shift ? CrossProductKernel<true> : CrossProductKernel<false>,
             {blocks, kThreads, kStages * 2 * kHalfBytes}, p);
    }
    AddPartials(call, blocks.z, product, group);
  }
}

}  // namespace jaxdnn::cuda
