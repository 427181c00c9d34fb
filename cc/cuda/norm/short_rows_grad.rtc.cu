// The backward pass of short_rows.rtc.cu. A thread keeps its columns from row to row, so the pass
// that finds dx also sums the gradients of the scale and the bias. Each block leaves a partial sum.

#include "cuda/norm/short_row.cuh"

namespace jaxdnn::cuda {

using ColumnSums = A[kHeld][V];

__device__ __forceinline__ void FinishRow(const Parameters& p, const ShortRow& row,
                                          ColumnSums& dscale, ColumnSums& dbias) {
  Pack<T, V> xs[kHeld] = {}, dys[kHeld] = {};
  Prologue::Inputs<V> inputs[kHeld] = {};
  row.ForEach([&](int k) {
    xs[k] = *Packs<V>(p.x + row.At(k));
    dys[k] = *Packs<V>(p.dy + row.At(k));
    inputs[k] = p.prologue.Fetch<V>(row.At(k));
  });
  const A mean = kCentres && row.exists ? p.mean[row.index] : 0;
  const A rstd = row.exists ? p.rstd[row.index] : 0;
  auto normalise = [&](int k, A(&n)[V]) {
    xs[k].To(n);
    Each<V>([&](int i) { n[i] = (n[i] - mean) * rstd; });
  };

  // This is dy at first, and then the gradient of the normalised row.
  A gradient[kHeld][V] = {}, sum = 0, products = 0;
  row.ForEach([&](int k) {
    A n[V], scale[V], bias[V];
    normalise(k, n);
    LoadOr<A>(p.scale, row.Column(k), 1, scale);
    LoadOr<A>(p.bias, row.Column(k), 0, bias);
    Each<V>([&](int i) { inputs[k].supplied[i] = fma(n[i], scale[i], bias[i]); });
    dys[k].To(gradient[k]);
    p.prologue.Write(row.At(k), Prologue::Apply(gradient[k], inputs[k], {}));
    Each<V>([&](int i) {
      dscale[k][i] += gradient[k][i] * n[i];
      dbias[k][i] += gradient[k][i];
      gradient[k][i] *= scale[i];
      sum += gradient[k][i];
      products += gradient[k][i] * n[i];
    });
  });

  const A offset = kCentres ? ShortRow::Mean(sum) : 0, slope = ShortRow::Mean(products);
  row.ForEach([&](int k) {
    A dx[V];
    normalise(k, dx);
    Each<V>([&](int i) { dx[i] = (gradient[k][i] - offset - slope * dx[i]) * rstd; });
    Store(p.dx + row.At(k), dx);
  });
}

// Adds the block's rows of threads up, in a fixed order.
__device__ __forceinline__ void StorePartial(const ColumnSums& sums, A* partial) {
  A* table = reinterpret_cast<A*>(SharedMemory());
  const ShortRow row(0, kRowsOfBlock);
  __syncthreads();
  row.ForEach([&](int k) { Store(table + row.At(k), sums[k]); });
  __syncthreads();
  for (int column = threadIdx.x; column < kWidth; column += kThreads) {
    A total = 0;
    for (int i = 0; i < kRowsOfBlock; ++i) total += table[i * kWidth + column];
    partial[blockIdx.x * kWidth + column] = total;
  }
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    ShortRowsGradKernel(const __grid_constant__ Parameters p) {
  ColumnSums dscale = {}, dbias = {};
#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x} * kRowsOfBlock; first < p.rows;
       first += gridDim.x * kRowsOfBlock) {
    FinishRow(p, ShortRow(first, p.rows), dscale, dbias);
  }
  if constexpr (kSumsScale) StorePartial(dscale, p.dscale);
  if constexpr (kSumsBias) StorePartial(dbias, p.dbias);
}

}  // namespace jaxdnn::cuda
