// Batch and group norm, backward: one launch sums, meets at a barrier, and writes dx.

#include "common/norm.h"
#include "cuda/column.cuh"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace {

constexpr int kRing = 4;

template <typename T, int V>
__global__ void __launch_bounds__(kColumnThreads, 1)
    NormGradKernel(const __grid_constant__ NormBackward<T> p,
                   const __grid_constant__ ColumnPlan plan) {
  using A = Wide<T>;
  using P = Pack<T, V>;
  // Only one of these two is in use. The mask comes in words, the least that can be copied.
  const Slots<P, kSpareSlots> residuals(0, kSpareSlots);
  const Slots<uint32_t, kSpareSlots> masks(0, kSpareSlots);
  const Slots<P, kRing> xs(kSpareSlots, plan.slots), dys(kSpareSlots + plan.slots, plan.slots);

  for (int wave = 0; wave < plan.waves; ++wave) {
    const Column<T, V> column(plan, wave);
    A mean[V] = {}, rstd[V] = {}, gain[V] = {}, bias[V] = {};
    if (column.active) {
      Load(p.mean + column.channel, mean), Load(p.var + column.channel, rstd);
      LoadOr<A>(p.scale, column.channel, 1, gain), LoadOr<A>(p.bias, column.channel, 0, bias);
      Each<V>([&](int i) { rstd[i] = p.InverseStd(rstd[i]), gain[i] *= rstd[i]; });
    }

    auto read = [&](int step, A(&centred)[V], A(&gradient)[V]) {
      P(xs[step]).To(centred), P(dys[step]).To(gradient);
      Each<V>([&](int i) { centred[i] -= mean[i]; });
    };
    // Repeats the forward pass's arithmetic, so both see the same side of a kink.
    auto undo_activation = [&](int step, const A(&centred)[V], A(&gradient)[V]) {
      A z[V];
      Each<V>([&](int i) { z[i] = fma(centred[i], gain[i], bias[i]); });
      if (p.residual) {
        A residual[V];
        P(residuals[step]).To(residual);
        Each<V>([&](int i) { z[i] += residual[i]; });
      }
      p.activation.Backward(z, gradient);
    };

    A offset[V] = {}, slope[V] = {};
    if (!p.offset) {
      auto mask_byte = [&](int step) { return static_cast<uint64_t>(column.At(step)) / V; };
      Sweep<kRing>(
          column.steps,
          [&](int step) {
            const int64_t at = column.At(step);
            CopyAsync(&xs[step], Packs<V>(p.x + at)), CopyAsync(&dys[step], Packs<V>(p.dy + at));
            if (V > 1 && p.mask) {
              CopyAsync(&masks[step], reinterpret_cast<uint32_t*>(p.mask) + mask_byte(step) / 4);
            } else if (p.residual) {
              CopyAsync(&residuals[step], Packs<V>(p.residual + at));
            }
          },
          [&](int step) {
            A centred[V], dz[V];
            read(step, centred, dz);
            if (V > 1 && p.mask) {
              const uint32_t bits = masks[step] >> mask_byte(step) % 4 * 8;
              Each<V>([&](int i) { dz[i] = bits >> i & 1 ? dz[i] : 0; });
            } else {
              undo_activation(step, centred, dz);
            }
            Each<V>([&](int i) { offset[i] += dz[i], slope[i] += dz[i] * centred[i]; });
            if (p.dz) Store(p.dz + column.At(step), dys[step] = P::From(dz));
            if (p.frozen && p.dx) {
              Each<V>([&](int i) { dz[i] *= gain[i]; });
              Store(p.dx + column.At(step), dz);
            }
          });
      column.SumUnit(offset, slope);
      Each<V>([&](int i) { slope[i] *= rstd[i]; });
      if (column.Leads()) {
        Store(p.dbias + column.channel, offset), Store(p.dscale + column.channel, slope);
      }
      if (p.frozen || !p.dx) continue;
      A scale[V] = {};
      if (column.active) LoadOr<A>(p.scale, column.channel, 1, scale);
      Each<V>([&](int i) { offset[i] *= scale[i] * p.share, slope[i] *= scale[i] * p.share; });
      column.SumRuns(offset, slope);
    } else if (column.active) {
      Load(p.offset + column.channel, offset), Load(p.slope + column.channel, slope);
    }
    Each<V>([&](int i) { offset[i] *= rstd[i], slope[i] *= rstd[i] * rstd[i]; });

    const int last = column.steps - 1;
    const T* gradients = p.dz ? p.dz : p.dy;
    Sweep<kRing>(
        column.steps,
        [&](int back) {
          const int step = last - back;
          if (!p.offset && xs.Holds(step, column.steps)) return;
          CopyAsync(&xs[step], Packs<V>(p.x + column.At(step)));
          CopyAsync(&dys[step], Packs<V>(gradients + column.At(step)));
        },
        [&](int back) {
          const int step = last - back;
          A centred[V], dx[V];
          read(step, centred, dx);
          if (!p.dz) undo_activation(step, centred, dx);
          Each<V>([&](int i) { dx[i] = dx[i] * gain[i] - offset[i] - centred[i] * slope[i]; });
          Store(p.dx + column.At(step), dx);
        });
  }
}

}  // namespace

void NormGrad(const Call& call) {
  const Buffer& x = call.Get("x", 3);
  DispatchVector(call, x.type, x.shape[2], [&](auto vector) {
    using T = typename decltype(vector)::Type;
    constexpr int V = vector.V;
    const NormBackward<T> p(call);
    Require(V > 1 || !p.mask, "a mask needs buffers that are aligned to 16 bytes");
    if (p.samples * p.channels == 0) return;
    const int passes = 2 + call.Has("dx") + call.Has("dz") + call.Has("residual");
    const bool sums = !p.offset, rereads = sums && p.dx && !p.frozen;
    const ColumnPlan plan = PlanColumns(call, {p.samples, p.rows, p.channels, p.pooled, x.type, V,
                                               passes, 2, kRing, sums, rereads});
    Launch(call, NormGradKernel<T, V>, plan.grid, p, plan);
  });
}

}  // namespace jaxdnn::cuda
