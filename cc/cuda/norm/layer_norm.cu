// Layer and RMS norm over the rows of (rows, width). The backward pass here finds dx, along the
// rows. layer_norm_sums.rtc.cu finds the parameters' gradients, down the columns.

#include "common/layer_norm.h"
#include "cuda/runtime/targets.h"
#include "cuda/softmax/row.cuh"

namespace jaxdnn::cuda {
namespace {

// The terms of z = n * scale + bias + residual, for one row.
template <typename T, int V>
struct Affine {
  using A = Wide<T>;
  const LayerNormProblem<T>& p;
  const Row<T, V>& row;
  int64_t parameters;

  __device__ Affine(const LayerNormProblem<T>& problem, const Row<T, V>& row, int64_t width)
      : p(problem), row(row), parameters(row.index < p.rows ? 0 : row.index / p.rows * width) {}

  __device__ __forceinline__ void Scale(int column, A (&values)[V]) const {
    A scale[V];
    if (p.scale)
      Load(p.scale + parameters + column, scale), Each<V>([&](int i) { values[i] *= scale[i]; });
  }

  __device__ __forceinline__ void Apply(int column, A (&values)[V]) const {
    A term[V] = {};
    auto add = [&] { Each<V>([&](int i) { values[i] += term[i]; }); };
    Scale(column, values);
    if (p.bias) Load(p.bias + parameters + column, term), add();
    if (p.residual) Load(row.Of(p.residual) + column, term), add();
  }
};

template <typename T, int V>
__global__ void __launch_bounds__(kMostRowThreads, 2)
    LayerNormKernel(const __grid_constant__ RowPlan plan,
                    const __grid_constant__ LayerNormProblem<T> p, Wide<T> eps) {
  using A = Wide<T>;
  using Moments = Tuple<A, 3>;  // The count, the mean, and the sum of squared deviations.
  const Row<T, V> row(plan);
  const A origin = row.Exists() && !p.rms ? A(*row.Of(p.x)) : 0;
  typename Row<T, V>::Held held;
  // Each thread measures from its own first element, so nothing large cancels.
  A count = 0, shift = origin, sum = 0, squares = 0;
  for (int round = 0; round < plan.rounds; ++round) {
    row.Fetch(p.x, round, held);
    row.ForEach(round, [&](int k, int) {
      A x[V];
      held[k].To(x);
      if (round == 0 && k == 0 && !p.rms) shift = x[0];
      count += V;
      Each<V>([&](int i) { sum += x[i] - shift, squares += (x[i] - shift) * (x[i] - shift); });
    });
  }
  if (p.rms) sum = 0;
  // Means are kept as gaps from the row's first element, so that a constant's is exact.
  const A gap = sum * Reciprocal(Max<A>(count, 1));
  const Moments own = {{count, shift - origin + gap, Max<A>(squares - gap * sum, 0)}};
  const Moments all = row.Reduce(own, {}, [](Moments m, auto combine) {
    const A total = combine(m[0], Plus());
    const A mean = combine(m[0] * m[1], Plus()) * Reciprocal(Max<A>(total, 1));
    return Moments{{total, mean, combine(m[2] + m[0] * (m[1] - mean) * (m[1] - mean), Plus())}};
  });
  const A mean = origin + all[1], rstd = InverseRoot(all[2] * Reciprocal(all[0]) + eps);
  if (row.Leads()) p.mean[row.index] = mean, p.rstd[row.index] = rstd;

  const Affine<T, V> affine(p, row, plan.width);
  for (int round = plan.rounds - 1; round >= 0; --round) {
    if (round < plan.rounds - 1) row.Fetch(p.x, round, held);
    row.ForEach(round, [&](int k, int column) {
      A z[V];
      held[k].To(z);
      Each<V>([&](int i) { z[i] = (z[i] - mean) * rstd; });
      affine.Apply(column, z);
      p.activation.Apply(z);
      Store(row.Of(p.y) + column, z);
    });
  }
}

template <typename T, int V>
__global__ void __launch_bounds__(kMostRowThreads)
    LayerNormGradKernel(const __grid_constant__ RowPlan plan,
                        const __grid_constant__ LayerNormProblem<T> p) {
  using A = Wide<T>;
  const Row<T, V> row(plan);
  const Affine<T, V> affine(p, row, plan.width);
  const A mean = row.Exists() ? p.mean[row.index] : 0, rstd = row.Exists() ? p.rstd[row.index] : 0;
  typename Row<T, V>::Held xs, dzs;
  auto normalise = [&](int k, A(&n)[V]) {
    xs[k].To(n);
    Each<V>([&](int i) { n[i] = (n[i] - mean) * rstd; });
  };
  Tuple<A, 2> sums = {};
  for (int round = 0; round < plan.rounds; ++round) {
    row.Fetch(p.x, round, xs), row.Fetch(p.dy, round, dzs);
    row.ForEach(round, [&](int k, int column) {
      A n[V], dz[V];
      dzs[k].To(dz);
      if (p.dz) {
        normalise(k, n), affine.Apply(column, n);
        p.activation.Backward(n, dz);
        *Packs<V>(row.Of(p.dz) + column) = dzs[k] = Pack<T, V>::From(dz);
      }
      normalise(k, n), affine.Scale(column, dz);
      Each<V>([&](int i) { sums[0] += dz[i], sums[1] += dz[i] * n[i]; });
    });
  }
  sums = row.Sum(sums);
  const A share = Reciprocal(A(plan.width));
  const A offset = p.rms ? 0 : sums[0] * share, slope = sums[1] * share;
  for (int round = plan.rounds - 1; round >= 0; --round) {
    if (round < plan.rounds - 1)
      row.Fetch(p.x, round, xs), row.Fetch(p.dz ? p.dz : p.dy, round, dzs);
    row.ForEach(round, [&](int k, int column) {
      A n[V], dx[V];
      normalise(k, n), dzs[k].To(dx), affine.Scale(column, dx);
      Each<V>([&](int i) { dx[i] = (dx[i] - offset - slope * n[i]) * rstd; });
      Store(row.Of(p.dx) + column, dx);
    });
  }
}

}  // namespace

void LayerNorm(const Call& call) {
  Require(call.Has("y"), "the buffer y is missing");
  DispatchRows(call, call.Get("x", 2), [&](auto vector, const RowPlan& plan) {
    using T = typename decltype(vector)::Type;
    Launch(call, LayerNormKernel<T, vector.V>, plan.grid, plan, LayerNormProblem<T>(call),
           call.Real("eps"));
  });
}

void LayerNormGrad(const Call& call) {
  const Buffer& x = call.Get("x", 2);
  RequireLayerNormGradients(call);
  Require(!call.Has("dscale"), "it does not sum down the columns");
  DispatchRows(call, x, [&](auto vector, const RowPlan& plan) {
    using T = typename decltype(vector)::Type;
    Launch(call, LayerNormGradKernel<T, vector.V>, plan.grid, plan, LayerNormProblem<T>(call));
  });
}

}  // namespace jaxdnn::cuda
