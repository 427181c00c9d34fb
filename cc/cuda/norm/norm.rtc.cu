// Batch and group norm, forward: one launch measures, meets at a barrier, and normalises.
//
// x is (samples, rows, channels), and each sample has its own statistics and parameters. Statistics
// run over the rows, and over runs of `pooled` channels. So batch norm is one sample with
// `pooled` = 1, and group norm is one sample for each image. Without kMeasures, they are given.

#include "cuda/fusion/column.cuh"

namespace jaxdnn::cuda {

// Sums run over x less a shift, so that nothing large cancels and a constant's mean is exact. The
// shift is the median of three scattered rows, which one outlier cannot move.
__device__ __forceinline__ void Measure(const Parameters& p, const Column& column,
                                        const Slots<Pack<T, V>, kRing>& xs, A (&mean)[V],
                                        A (&var)[V]) {
  A shift[V] = {}, low[V] = {}, high[V] = {}, sums[V] = {}, squares[V] = {};
  if (column.active) {
    column.LoadOfRuns(p.x, p.plan.rows * 197 / 1024, low);
    column.LoadOfRuns(p.x, p.plan.rows * 541 / 1024, shift);
    column.LoadOfRuns(p.x, p.plan.rows * 887 / 1024, high);
  }
  const auto x = column.In(p.x);
  auto fetch = [&](int step) { CopyAsync(&xs[step], Packs<V>(x.own + x.At(step))); };
  StartSweep<kRing>(column.steps, fetch);
  Each<V>([&](int i) { shift[i] = Clamp(shift[i], Min(low[i], high[i]), Max(low[i], high[i])); });
  FinishSweep<kRing>(column.steps, fetch, [&](int step) {
    A values[V];
    Pack<T, V>(xs[step]).To(values);
    Each<V>([&](int i) {
      const A gap = values[i] - shift[i];
      sums[i] += gap;
      squares[i] += gap * gap;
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

__global__ void __launch_bounds__(kColumnThreads, 1)
    NormKernel(const __grid_constant__ Parameters p) {
  const Slots<Pack<T, V>, kRing> xs(kSpareSlots, p.plan.slots);

  Column::ForEachWave(p.plan, [&](const Column& column) {
    const int64_t channel = column.active ? column.channel : 0;
    A mean[V], var[V], gain[V], bias[V];
    LoadOr<A>(p.scale, channel, 1, gain);
    LoadOr<A>(p.bias, channel, 0, bias);
    if constexpr (kMeasures) {
      Measure(p, column, xs, mean, var);
      if (column.Leads()) {
        Store(p.mean + channel, mean);
        Store(p.var + channel, var);
      }
    } else {
      Load(p.mean + channel, mean);
      Load(p.var + channel, var);
    }
    if (Epilogue::kResults + Epilogue::kWritesFp8 == 0 || !column.active) return;
    const auto x = column.In(p.x);
    const auto y = column.In(p.epilogue);
    const FusedStreams<Epilogue> streams(y.own, kSpareSlots + p.plan.slots);
    const auto channels = y.own.LoadChannels<V>(channel);
    Each<V>([&](int i) { gain[i] *= InverseRoot(var[i] + p.eps); });

    const int last = column.steps - 1;
    Sweep<kSpareSlots>(
        column.steps,
        [&](int back) {
          const int step = last - back;
          if (!kMeasures || !xs.Holds(step, column.steps)) {
            CopyAsync(&xs[step], Packs<V>(x.own + x.At(step)));
          }
          streams.Fetch(step, y.At(step));
        },
        [&](int back) {
          const int step = last - back;
          const int64_t at = y.At(step);
          A z[V];
          Pack<T, V>(xs[step]).To(z);
          Each<V>([&](int i) { z[i] = fma(z[i] - mean[i], gain[i], bias[i]); });
          y.own.Write(at, Epilogue::Apply(z, streams.Read(step, at), channels));
        });
  });
}

}  // namespace jaxdnn::cuda
