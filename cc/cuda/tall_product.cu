// The tall product on any card. It is bound by memory, so blocks persist, and their ring of copies
// runs on into the next tile during the epilogue, which writes straight from registers.

#include "cuda/intrinsics.cuh"
#include "cuda/tall_product.cuh"
#include "cuda/targets.h"
#include "cuda/tensor_cores.cuh"

namespace jaxdnn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTileRows = 128;
constexpr int kStages = 3;
constexpr int kVector = 8;
constexpr int kStepVectors = 8;  // Of the depth, in one stage.
constexpr int kRowBytes = 16 * kStepVectors;

// A warp has 32 rows and kSpans spans of 32 columns. Two warps lie side by side.
template <int kSpans>
constexpr int kStageBytes = (kTileRows + 64 * kSpans) * kRowBytes;

// The eight rows that one fragment comes from hold the same vector in different banks.
__device__ __forceinline__ int Swizzled(int row, int vector) {
  return row * kRowBytes + (vector ^ (row & 7)) * 16;
}

template <typename T, int kSpans>
__device__ __forceinline__ void Fetch(const TallProblem<T>& p, char* stage, int64_t top, int left,
                                      int right, int step) {
  const int row = threadIdx.x / kStepVectors, within = threadIdx.x % kStepVectors;
  const int vector = step * kStepVectors + within;
  const bool deep_enough = vector < p.vectors, in_x = vector < p.x_vectors || !deep_enough;
  int beyond = vector - p.x_vectors;
  if (beyond >= p.extra_vectors) beyond -= p.extra_vectors;
  const int pitch = (in_x ? p.x_vectors : p.extra_vectors) * kVector;
  const T* from =
      (in_x ? p.x + vector * kVector : p.extra + beyond * kVector) + (top + row) * pitch;
  const int rows = deep_enough ? Min<int64_t>(p.rows - top, kTileRows) : 0;
  char* to = stage + Swizzled(row, within);
  Each<kTileRows / 32>([&](int i) {
    CopyOrClearAsync(to + 32 * i * kRowBytes, from + 32 * i * pitch, row + 32 * i < rows);
  });
  // A span's columns are shuffled, so that a thread's sums are eight neighbours in y.
  const int column = left + row % 8 / 2 * 8 + row / 8 * 2 + row % 2;
  Each<2 * kSpans>([&](int i) {
    if (column + 32 * i >= right) return;
    CopyOrClearAsync<true>(to + (kTileRows + 32 * i) * kRowBytes,
                           p.w + ((column + 32 * i) * p.vectors + vector) * kVector, deep_enough);
  });
}

// Finishes a span: for this thread, the rows top + 8 * i at the columns from `column` on.
template <typename T>
__device__ __forceinline__ void Finish(const TallProblem<T>& p, const float (&sums)[2][4][4],
                                       int64_t top, int column) {
  const int rows = Clamp<int64_t>(p.rows - top, 0, 32), pitch = 8 * p.columns;
  const int64_t at = top * p.columns + column;
  Pack<T, kVector> residuals[4] = {};
  Each<4>([&](int i) {
    if (p.residual && 8 * i < rows) residuals[i] = *Packs<kVector>(p.residual + at + i * pitch);
  });
  float gain[kVector], bias[kVector];
  LoadOr<float>(p.gain, column, 1, gain), LoadOr<float>(p.bias, column, 0, bias);
  float z[4 * kVector];
  Each<4>([&](int i) {
    Each<kVector>([&](int j) {
      z[i * kVector + j] = fma(sums[i / 2][j / 2][i % 2 * 2 + j % 2], gain[j], bias[j]);
    });
  });
  if (p.residual) {
    Each<4>([&](int i) {
      float residual[kVector];
      residuals[i].To(residual);
      Each<kVector>([&](int j) { z[i * kVector + j] += residual[j]; });
    });
  }
  if (p.mask) {
    const float ceiling = p.Ceiling();
    uint8_t* mask = p.mask + static_cast<uint64_t>(at) / kVector;
    Each<4>([&](int i) {
      uint32_t bits = 0;
      Each<kVector>([&](int j) {
        const float value = z[i * kVector + j];
        if (value > 0 && !(value >= ceiling)) bits |= 1 << j;
      });
      if (8 * i < rows) mask[i * p.columns] = bits;
    });
  }
  p.activation.Apply(z);
  Each<4>([&](int i) {
    float values[kVector];
    Each<kVector>([&](int j) { values[j] = z[i * kVector + j]; });
    if (8 * i < rows) Store(p.y + at + i * pitch, values);
  });
}

template <typename T, int kSpans>
__global__ void __launch_bounds__(kThreads, 2)
    TallProductKernel(const __grid_constant__ TallProblem<T> p, int tile_columns) {
  const int left = blockIdx.x * tile_columns, right = Min(left + tile_columns, p.columns);
  const int steps = CeilDiv(p.vectors, kStepVectors), lane = threadIdx.x % 32;
  const int warp_top = threadIdx.x / 32 % 4 * 32, warp_left = threadIdx.x / 128 * 32 * kSpans;
  const int64_t first = int64_t{blockIdx.y} * kTileRows, stride = int64_t{gridDim.y} * kTileRows;
  auto stage_at = [](int slot) { return SharedMemory() + slot * kStageBytes<kSpans>; };

  int64_t next_top = first;
  int next_step = 0;
  auto fetch_next = [&](int slot) {
    if (next_top < p.rows) Fetch<T, kSpans>(p, stage_at(slot), next_top, left, right, next_step);
    if (++next_step == steps) next_step = 0, next_top += stride;
    EndCopyBatch();
  };
  // Half a row of the tile for each thread. Its two ends cover the lines that it lies in.
  auto prefetch_residual = [&](int64_t top) {
    const int64_t row = top + threadIdx.x / 2;
    if (!p.residual || row >= p.rows) return;
    PrefetchToL2(p.residual + row * p.columns + (threadIdx.x % 2 ? right - 1 : left));
  };
  Each<kStages - 1>(fetch_next);
  prefetch_residual(first);

  int slot = 0;
  for (int64_t top = first; top < p.rows; top += stride) {
    float sums[kSpans][2][4][4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, slot = (slot + 1) % kStages) {
      AwaitCopies<kStages - 2>();
      __syncthreads();
      fetch_next((slot + kStages - 1) % kStages);
      const char* stage = stage_at(slot);
      Each<kStepVectors / 2>([&](int k) {
        if (step * kStepVectors + 2 * k >= p.vectors || left + warp_left >= right) return;
        uint32_t a[2][4], b[4];
        Each<2>([&](int i) {
          LoadFragments<false>(stage + Swizzled(warp_top + 16 * i + lane % 16, 2 * k + lane / 16),
                               a[i]);
        });
        Each<2 * kSpans>([&](int pair) {
          const int row = kTileRows + warp_left + 16 * pair + lane / 16 * 8 + lane % 8;
          LoadFragments<false>(stage + Swizzled(row, 2 * k + lane / 8 % 2), b);
          Each<4>([&](int i) {
            MultiplyAdd<T>(a[i / 2], b + i % 2 * 2, sums[pair / 2][i / 2][pair % 2 * 2 + i % 2]);
          });
        });
      });
    }
    prefetch_residual(top + stride);
    Each<kSpans>([&](int span) {
      const int column = left + warp_left + 32 * span + lane % 4 * kVector;
      if (column < right) Finish(p, sums[span], top + warp_top + lane / 4, column);
    });
  }
}

template <typename T>
TallProblem<T> Read(const Call& call, int64_t group) {
  const Buffer &x = call.Get("x", 2), &w = call.Get("w", 2);
  const int64_t rows = x.shape[0], depth = x.shape[1], columns = w.shape[0];
  const int64_t extra = call.Has("extra") ? call.Get("extra", 2).shape[1] : 0;
  Require(depth % kVector == 0 && extra % kVector == 0 && columns % kVector == 0 && call.Aligned(),
          "it takes aligned buffers, with rows of a multiple of 16 bytes");
  Require(depth > 0 && w.size() < 1 << 30 && Max(columns, w.shape[1]) < 1 << 22,
          "w is empty or too large");
  auto data = [&](std::string_view name, DType type, const Shape& shape) {
    return call.Has(name) ? call.Get(name, type, shape).group(group) : nullptr;
  };
  Require(call.Has("y") && call.Has("extra") == (extra > 0), "y is missing, or extra is empty");
  return {static_cast<T*>(x.group(group)),
          static_cast<T*>(data("extra", x.type, {rows, extra})),
          static_cast<T*>(data("w", x.type, {columns, depth + 2 * extra})),
          static_cast<T*>(data("residual", x.type, {rows, columns})),
          static_cast<float*>(data("gain", DType::kF32, {columns})),
          static_cast<float*>(data("bias", DType::kF32, {columns})),
          static_cast<T*>(data("y", x.type, {rows, columns})),
          static_cast<uint8_t*>(data("mask", DType::kU8, {rows, columns / kVector})),
          rows,
          static_cast<int>(columns),
          static_cast<int>(depth / kVector),
          static_cast<int>(extra / kVector),
          static_cast<int>(w.shape[1] / kVector),
          Activation(call)};
}

template <typename T>
void Run(const Call& call, const TallProblem<T>& p) {
  if (p.rows == 0 || p.columns == 0) return;
  if (CurrentDevice().features.wgmma && p.rows < 1 << 30) return TallProductOnHopper(call, p);
  const int width = 16 * PartSize(CeilDiv(p.columns, 16), 8), tiles = CeilDiv(p.columns, width);
  const int64_t resident = Max(2 * CurrentDevice().multiprocessors / tiles, 1);
  const dim3 blocks(tiles, Min(CeilDiv(p.rows, kTileRows), resident));
  Launch(call, width > 64 ? TallProductKernel<T, 2> : TallProductKernel<T, 1>,
         {blocks, kThreads, kStages * (width > 64 ? kStageBytes<2> : kStageBytes<1>)}, p, width);
}

}  // namespace

void TallProduct(const Call& call) {
  DispatchFloat(call.Get("x").type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (sizeof(T) != 2) {
      Fail("it takes bfloat16 or float16");
    } else {
      for (int64_t group = 0; group < call.groups; ++group) Run(call, Read<T>(call, group));
    }
  });
}

}  // namespace jaxdnn::cuda
