// Batch and group norm, forward: one launch measures, meets at a barrier, and normalises.

#include "common/norm.h"
#include "cuda/column.cuh"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace {

// The first pass reads one array, so it must reach further ahead to keep memory busy.
constexpr int kRing = 8;

template <typename A, int V>
struct Moments {
  A count = 0;
  A mean[V] = {};
  A squares[V] = {};  // The sum of squared deviations from the mean.

  // Merges the threads' moments into those of `total` elements. Means are averaged as gaps from
  // an element of the data, so that a constant's mean is exact.
  template <typename T>
  __device__ void MergeBlock(const Column<T, V>& column, const A (&origin)[V], A total,
                             int pooled) {
    A gaps[V];
    Each<V>([&](int i) { gaps[i] = count > 0 ? count * (mean[i] - origin[i]) : 0; });
    column.Sum(gaps, pooled);
    Each<V>([&](int i) {
      const A merged = origin[i] + gaps[i] / total, gap = mean[i] - merged;
      if (count > 0) squares[i] += count * gap * gap;
      mean[i] = merged;
    });
    column.Sum(squares, pooled);
  }
};

template <typename T, int V>
__device__ __forceinline__ Moments<Wide<T>, V> Measure(const NormForward<T>& p,
                                                       const ColumnPlan& plan,
                                                       const Column<T, V>& column,
                                                       const Slots<Pack<T, V>, kRing>& xs) {
  using A = Wide<T>;
  A origin[V] = {}, shift[V] = {}, sums[V] = {};
  if (column.active && p.rows > 0) Each<V>([&](int i) { origin[i] = A(p.x[column.Corner(i)]); });

  // Each thread measures from its own first element, so nothing large cancels.
  Moments<A, V> moments;
  Sweep<kRing>(
      column.steps, [&](int step) { CopyAsync(&xs[step], Packs<V>(p.x + column.At(step))); },
      [&](int step) {
        A x[V];
        Pack<T, V>(xs[step]).To(x);
        if (step == 0) Each<V>([&](int i) { shift[i] = x[i]; });
        Each<V>([&](int i) {
          const A gap = x[i] - shift[i];
          sums[i] += gap, moments.squares[i] += gap * gap;
        });
      });
  moments.count = column.steps;
  Each<V>([&](int i) {
    const A gap = sums[i] / Max(column.steps, 1);
    moments.mean[i] = shift[i] + gap;
    moments.squares[i] = Max<A>(moments.squares[i] - gap * sums[i], 0);
  });

  if (plan.splits > 1) {
    moments.MergeBlock(column, origin, column.BlockRows(), 1);
    Moments<A, V> all;
    column.Exchange(
        moments.mean, moments.squares, [&](int split, const A(&mean)[V], const A(&squares)[V]) {
          const A count = column.RowsOf(split);
          Each<V>([&](int i) {
            MergeMoments(all.count, all.mean[i], all.squares[i], count, mean[i], squares[i]);
          });
          all.count += count;
        });
    moments = all;
  }
  moments.MergeBlock(column, origin, p.rows * p.pooled, plan.pooled);
  return moments;
}

template <typename T, int V>
__global__ void __launch_bounds__(kColumnThreads, 1)
    NormKernel(const __grid_constant__ NormForward<T> p, const __grid_constant__ ColumnPlan plan) {
  using A = Wide<T>;
  const Slots<Pack<T, V>, kSpareSlots> residuals(0, kSpareSlots);
  const Slots<Pack<T, V>, kRing> xs(kSpareSlots, plan.slots);

  for (int wave = 0, waves = Column<T, V>::Waves(plan); wave < waves; ++wave) {
    const Column<T, V> column(plan, wave);
    A mean[V], var[V], gain[V], bias[V];
    if (column.active) {
      Each<V>([&](int i) {
        gain[i] = p.Scale(column.channel + i), bias[i] = p.Bias(column.channel + i);
      });
    }
    if (p.measure) {
      const Moments<A, V> moments = Measure(p, plan, column, xs);
      Each<V>([&](int i) {
        mean[i] = moments.mean[i], var[i] = moments.squares[i] / A(p.rows * p.pooled);
      });
      if (column.Leads()) Store(p.mean + column.channel, mean), Store(p.var + column.channel, var);
    } else if (column.active) {
      Load(p.mean + column.channel, mean), Load(p.var + column.channel, var);
    }
    if (!p.y || !column.active) continue;
    Each<V>([&](int i) { gain[i] *= p.InverseStd(var[i]); });

    const int last = column.steps - 1;
    Sweep<kSpareSlots>(
        column.steps,
        [&](int back) {
          const int step = last - back;
          if (!p.measure || !xs.Holds(step, column.steps)) {
            CopyAsync(&xs[step], Packs<V>(p.x + column.At(step)));
          }
          if (p.residual) CopyAsync(&residuals[step], Packs<V>(p.residual + column.At(step)));
        },
        [&](int back) {
          const int step = last - back;
          A z[V];
          Pack<T, V>(xs[step]).To(z);
          Each<V>([&](int i) { z[i] = fma(z[i] - mean[i], gain[i], bias[i]); });
          if (p.residual) {
            A residual[V];
            Pack<T, V>(residuals[step]).To(residual);
            Each<V>([&](int i) { z[i] += residual[i]; });
          }
          if (V > 1 && p.mask) {
            uint32_t bits = 0;
            Each<V>([&](int i) { bits |= z[i] > 0 ? 1 << i : 0; });
            p.mask[static_cast<uint64_t>(column.At(step)) / V] = bits;
          }
          p.activation.Apply(z);
          Store(p.y + column.At(step), z);
        });
  }
}

}  // namespace

void Norm(const Call& call) {
  const Buffer& x = call.Get("x", 3);
  DispatchVector(call, x.type, x.shape[2], [&](auto vector) {
    using T = typename decltype(vector)::Type;
    constexpr int V = vector.V;
    const NormForward<T> p(call);
    Require(V > 1 || !p.mask, "a mask needs buffers that are aligned to 16 bytes");
    if (p.samples * p.channels == 0) return;
    const int passes = 1 + call.Has("y") + call.Has("residual");
    const ColumnPlan plan = PlanColumns(call, {p.samples, p.rows, p.channels, p.pooled, x.type, V,
                                               passes, 1, kRing, p.measure, p.measure && p.y});
    Launch(call, NormKernel<T, V>, plan.grid, p, plan);
  });
}

}  // namespace jaxdnn::cuda
