// Layer norm, or without kCentres RMS norm, over rows that a part of a warp can hold.

#include "cuda/norm/short_row.cuh"

namespace jaxdnn::cuda {

__global__ void __launch_bounds__(kThreads) ShortRowsKernel(const __grid_constant__ Parameters p) {
  const ShortRow row(int64_t{blockIdx.x} * kRowsOfBlock, p.rows);
  A x[kHeld][V] = {};
  Epilogue::Inputs<V> inputs[kHeld] = {};
  row.ForEach([&](int k) {
    Load(p.x + row.At(k), x[k]);
    inputs[k] = p.epilogue.Fetch<V>(row.At(k));
  });

  A mean = 0, sum = 0, squares = 0;
  if constexpr (kCentres) {
    // The sum runs over gaps from the row's first element, so that a constant's mean is exact.
    const A origin = __shfl_sync(~0u, x[0][0], threadIdx.x % 32 & -kLanes);
    row.ForEach([&](int k) { Each<V>([&](int i) { sum += x[k][i] - origin; }); });
    mean = origin + ShortRow::Mean(sum);
  }
  row.ForEach([&](int k) {
    Each<V>([&](int i) {
      x[k][i] -= mean;
      squares += x[k][i] * x[k][i];
    });
  });
  const A rstd = InverseRoot(ShortRow::Mean(squares) + p.eps);
  if (row.exists && threadIdx.x % kLanes == 0) {
    p.mean[row.index] = mean;
    p.rstd[row.index] = rstd;
  }

  row.ForEach([&](int k) {
    A scale[V], bias[V];
    LoadOr<A>(p.scale, row.Column(k), 1, scale);
    LoadOr<A>(p.bias, row.Column(k), 0, bias);
    Each<V>([&](int i) { x[k][i] = fma(x[k][i] * rstd, scale[i], bias[i]); });
    p.epilogue.Write(row.At(k), Epilogue::Apply(x[k], inputs[k], {}));
  });
}

}  // namespace jaxdnn::cuda
