// Batch and group norm, backward: one launch sums, meets at a barrier, and writes dx.
//
// The prologue turns dy into dz, the gradient of the norm's own result. With n the normalised x:
//   dbias = sum(dz), dscale = sum(dz * n), dx = (scale * dz - offset - slope * n) / std.
// `offset` and `slope` are the means of scale * dz and scale * dz * n, or zero if kFrozen. Without
// kSums they are given, as for a sharded batch, and only dx is written.
//
// With kKeepsDz the prologue's first result is dz, and the second pass reads that in place of dy.
// Otherwise the prologue reads no tensor, and the second pass runs it again.
//
// The epilogue adds a shortcut's gradient to dx, and sums that for the biases before the norm.

#include "cuda/fusion/column.cuh"

namespace jaxdnn::cuda {

__global__ void __launch_bounds__(kColumnThreads, 1)
    NormGradKernel(const __grid_constant__ Parameters p) {
  using P = Pack<T, V>;
  const int slots = p.plan.slots;
  const Slots<P, kRing> xs(kSpareSlots, slots), dys(kSpareSlots + slots, slots);
  const FusedStreams<Prologue> streams(p.prologue, kSpareSlots + 2 * slots);
  static_assert(Epilogue::kTensors <= 1 && Epilogue::kPrepared == 0 && kRing <= kSpareSlots);

  Column::ForEachWave(p.plan, [&](const Column& column) {
    const int64_t channel = column.active ? column.channel : 0;
    const auto input = column.In(p.input);
    const auto dy = column.In(p.dy);
    const auto channels = p.prologue.LoadChannels<V>(channel);
    A mean[V], rstd[V], gain[V], bias[V];
    Load(p.mean + channel, mean);
    Load(p.var + channel, rstd);
    LoadOr<A>(p.scale, channel, 1, gain);
    LoadOr<A>(p.bias, channel, 0, bias);
    Each<V>([&](int i) {
      rstd[i] = InverseRoot(rstd[i] + p.eps);
      gain[i] *= rstd[i];
    });

    auto read = [&](int step, A(&centred)[V], A(&gradient)[V]) {
      P(xs[step]).To(centred);
      P(dys[step]).To(gradient);
      Each<V>([&](int i) { centred[i] -= mean[i]; });
    };
    // Repeats the forward pass's arithmetic, so both see the same side of a kink.
    auto run_prologue = [&](Prologue::Inputs<V> inputs, const A(&centred)[V], A(&gradient)[V]) {
      Each<V>([&](int i) { inputs.supplied[i] = fma(centred[i], gain[i], bias[i]); });
      return Prologue::Apply(gradient, inputs, channels);
    };

    A offset[V] = {}, slope[V] = {};
    if constexpr (kSums) {
      A sums[Room(Prologue::kSums)][V] = {};
      Sweep<kRing>(
          column.steps,
          [&](int step) {
            CopyAsync(&xs[step], Packs<V>(input.own.x + input.At(step)));
            CopyAsync(&dys[step], Packs<V>(dy.own + dy.At(step)));
            streams.Fetch(step, column.At(step));
          },
          [&](int step) {
            const int64_t at = column.At(step);
            A centred[V], dz[V];
            read(step, centred, dz);
            const auto outputs = run_prologue(streams.Read(step, at), centred, dz);
            Each<V>([&](int i) {
              offset[i] += dz[i];
              slope[i] += dz[i] * centred[i];
            });
            Each<Prologue::kSums * V>(
                [&](int i) { sums[i / V][i % V] += outputs.terms[i / V][i % V]; });
            if (kKeepsDz) dys[step] = P::From(dz);
            p.prologue.Write(at, outputs);
            if (kFrozen && input.own.dx) {
              Each<V>([&](int i) { dz[i] *= gain[i]; });
              Store(input.own.dx + input.At(step), dz);
            }
          });
      column.StoreSums<Prologue::kSums>(sums, p.sums);
      column.SumUnit(offset, slope);
      Each<V>([&](int i) { slope[i] *= rstd[i]; });
      if (column.Leads()) {
        Store(p.dbias + channel, offset);
        Store(p.dscale + channel, slope);
      }
      if (kFrozen || !input.own.dx) return;
      A scale[V];
      LoadOr<A>(p.scale, channel, 1, scale);
      Each<V>([&](int i) {
        offset[i] *= scale[i] * p.share;
        slope[i] *= scale[i] * p.share;
      });
      column.SumRuns(offset, slope);
    } else {
      Load(p.offset + channel, offset);
      Load(p.slope + channel, slope);
    }
    Each<V>([&](int i) {
      offset[i] *= rstd[i];
      slope[i] *= rstd[i] * rstd[i];
    });

    const int last = column.steps - 1;
    // It has the spare slots, which the prologue's streams have left by now.
    const FusedStreams<Epilogue> last_streams(input.own.epilogue, 0);
    A dx_sums[Room(Epilogue::kSums)][V] = {};
    Sweep<kRing>(
        column.steps,
        [&](int back) {
          const int step = last - back;
          last_streams.Fetch(step, input.At(step));
          if (kSums && xs.Holds(step, column.steps)) return;
          CopyAsync(&xs[step], Packs<V>(input.own.x + input.At(step)));
          const T* gradients =
              kKeepsDz ? p.prologue.results[0] + column.At(step) : dy.own + dy.At(step);
          CopyAsync(&dys[step], Packs<V>(gradients));
        },
        [&](int back) {
          const int step = last - back;
          A centred[V], dx[V];
          read(step, centred, dx);
          if (!kKeepsDz) run_prologue({}, centred, dx);
          Each<V>([&](int i) { dx[i] = dx[i] * gain[i] - offset[i] - centred[i] * slope[i]; });
          const auto outputs = Epilogue::Apply(dx, last_streams.Read(step, input.At(step)), {});
          Each<Epilogue::kSums * V>(
              [&](int i) { dx_sums[i / V][i % V] += outputs.terms[i / V][i % V]; });
          Store(input.own.dx + input.At(step), dx);
        });
    column.StoreSums<Epilogue::kSums>(dx_sums, p.dx_sums);
  });
}

}  // namespace jaxdnn::cuda
