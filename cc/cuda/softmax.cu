// Softmax and log-softmax over the rows of (rows, width), with an optional mask `where`.

#include "cuda/softmax.cuh"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace {

template <typename A, int V>
__device__ __forceinline__ void Hide(const uint8_t* where, A filler, A (&values)[V]) {
  int shown[V];
  Load(where, shown);
  Each<V>([&](int i) { values[i] = shown[i] ? values[i] : filler; });
}

template <typename T, int V, bool kMasked>
__global__ void __launch_bounds__(kMostRowThreads, 2)
    SoftmaxKernel(const __grid_constant__ RowPlan plan, const T* x, const uint8_t* where, T* y,
                  bool logarithm) {
  using A = Wide<T>;
  const Row<T, V> row(plan);
  typename Row<T, V>::Held held;
  const auto sums =
      SumExponentials<2>(row, plan.rounds, x, held, [&](int k, int column, A(&values)[V]) {
        held[k].To(values);
        if (kMasked) Hide<A>(row.Of(where) + column, -INFINITY, values);
      });
  const A top = sums[0], factor = logarithm ? log(sums[1]) : Reciprocal(sums[1]);
  for (int round = plan.rounds - 1; round >= 0; --round) {
    if (round < plan.rounds - 1) row.Fetch(x, round, held);
    row.ForEach(round, [&](int k, int column) {
      A values[V];
      held[k].To(values);
      if (logarithm) {
        Each<V>([&](int i) { values[i] = values[i] - top - factor; });
      } else {
        Each<V>([&](int i) { values[i] = Exp(values[i] - top) * factor; });
      }
      if (kMasked) Hide<A>(row.Of(where) + column, logarithm ? -INFINITY : 0, values);
      Store(row.Of(y) + column, values);
    });
  }
}

template <typename T, int V, bool kMasked>
__global__ void __launch_bounds__(kMostRowThreads, 2)
    SoftmaxGradKernel(const __grid_constant__ RowPlan plan, const T* y, const T* dy,
                      const uint8_t* where, T* dx, bool logarithm) {
  using A = Wide<T>;
  const Row<T, V> row(plan);
  typename Row<T, V>::Held ys, dys;
  auto read = [&](int k, int column, A(&values)[V], A(&gradient)[V]) {
    ys[k].To(values), dys[k].To(gradient);
    if (kMasked) Hide<A>(row.Of(where) + column, 0, gradient);
  };
  A sum = 0;
  for (int round = 0; round < plan.rounds; ++round) {
    row.Fetch(y, round, ys), row.Fetch(dy, round, dys);
    row.ForEach(round, [&](int k, int column) {
      A values[V], gradient[V];
      read(k, column, values, gradient);
      Each<V>([&](int i) { sum += gradient[i] * (logarithm ? 1 : values[i]); });
    });
  }
  sum = row.Sum(Tuple<A, 1>{{sum}})[0];
  for (int round = plan.rounds - 1; round >= 0; --round) {
    if (round < plan.rounds - 1) row.Fetch(y, round, ys), row.Fetch(dy, round, dys);
    row.ForEach(round, [&](int k, int column) {
      A values[V], gradient[V];
      read(k, column, values, gradient);
      if (logarithm) {
        Each<V>([&](int i) { gradient[i] -= Exp(values[i]) * sum; });
      } else {
        Each<V>([&](int i) { gradient[i] = values[i] * (gradient[i] - sum); });
      }
      Store(row.Of(dx) + column, gradient);
    });
  }
}

}  // namespace

void Softmax(const Call& call) {
  const Buffer& y = call.Get("y", 2);
  const uint8_t* where = call.Optional<uint8_t>("where", DType::kBool, y.shape);
  DispatchRows(call, y, [&](auto vector, const RowPlan& plan) {
    using T = typename decltype(vector)::Type;
    constexpr int V = vector.V;
    Launch(call, where ? SoftmaxKernel<T, V, true> : SoftmaxKernel<T, V, false>, plan.grid, plan,
           call.Data<T>("x", y.type, y.shape), where, static_cast<T*>(y.data), call.Integer("log"));
  });
}

void SoftmaxGrad(const Call& call) {
  const Buffer& y = call.Get("y", 2);
  const uint8_t* where = call.Optional<uint8_t>("where", DType::kBool, y.shape);
  DispatchRows(call, y, [&](auto vector, const RowPlan& plan) {
    using T = typename decltype(vector)::Type;
    constexpr int V = vector.V;
    Launch(call, where ? SoftmaxGradKernel<T, V, true> : SoftmaxGradKernel<T, V, false>, plan.grid,
           plan, static_cast<T*>(y.data), call.Data<T>("dy", y.type, y.shape), where,
           call.Data<T>("dx", y.type, y.shape), call.Integer("log"));
  });
}

}  // namespace jaxdnn::cuda
