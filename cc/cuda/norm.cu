// Batch and group norm, forward: one launch measures, meets at a barrier, and normalises.

#include "common/norm.h"
#include "cuda/column.cuh"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace {

// The first pass reads one array, so it must reach further ahead to keep memory busy.
constexpr int kRing = 8;

// Sums run over x less a shift, so that nothing large cancels and a constant's mean is exact. The
// shift is the median of three scattered rows, which one outlier cannot move.
template <typename T, int V>
__device__ __forceinline__ void Measure(const NormForward<T>& p, const Column<T, V>& column,
                                        const Slots<Pack<T, V>, kRing>& xs, Wide<T> (&mean)[V],
                                        Wide<T> (&var)[V]) {
  using A = Wide<T>;
  A shift[V] = {}, low[V] = {}, high[V] = {}, sums[V] = {}, squares[V] = {};
  if (column.active && p.rows > 0) {
    column.LoadOfRuns(p.x, p.rows * 197 / 1024, low);
    column.LoadOfRuns(p.x, p.rows * 541 / 1024, shift);
    column.LoadOfRuns(p.x, p.rows * 887 / 1024, high);
  }
  auto fetch = [&](int step) { CopyAsync(&xs[step], Packs<V>(p.x + column.At(step))); };
  StartSweep<kRing>(column.steps, fetch);
  Each<V>([&](int i) { shift[i] = Clamp(shift[i], Min(low[i], high[i]), Max(low[i], high[i])); });
  FinishSweep<kRing>(column.steps, fetch, [&](int step) {
    A x[V];
    Pack<T, V>(xs[step]).To(x);
    Each<V>([&](int i) {
      const A gap = x[i] - shift[i];
      sums[i] += gap, squares[i] += gap * gap;
    });
  });
  column.SumUnit(sums, squares);
  column.SumRuns(sums, squares);
  Each<V>([&](int i) {
    const A gap = sums[i] * p.share;
    mean[i] = shift[i] + gap;
    var[i] = Max<A>(squares[i] * p.share - gap * gap, 0);
  });
}

template <typename T, int V>
__global__ void __launch_bounds__(kColumnThreads, 1)
    NormKernel(const __grid_constant__ NormForward<T> p, const __grid_constant__ ColumnPlan plan) {
  using A = Wide<T>;
  const Slots<Pack<T, V>, kSpareSlots> residuals(0, kSpareSlots);
  const Slots<Pack<T, V>, kRing> xs(kSpareSlots, plan.slots);

  for (int wave = 0; wave < plan.waves; ++wave) {
    const Column<T, V> column(plan, wave);
    A mean[V], var[V], gain[V], bias[V];
    if (column.active) {
      LoadOr<A>(p.scale, column.channel, 1, gain), LoadOr<A>(p.bias, column.channel, 0, bias);
    }
    if (p.measure) {
      Measure(p, column, xs, mean, var);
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
