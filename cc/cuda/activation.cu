// y = activation(x * gain + bias + residual), or PReLU where there is a `slope`, and their
// gradients. Arrays are (rows, channels). A result may share its memory with an operand.

#include "common/activation.h"
#include "cuda/column.cuh"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kUnroll = 2;
constexpr int kRing = 4;

template <typename T>
struct Forward {
  Activation activation;
  const T *x, *residual;
  const Wide<T>*gain, *bias, *slope;
  T* y;
  int64_t size;  // Of one group.
  Divisor channels;
  int blocks;  // For each group.
};

template <typename T, int V>
__global__ void __launch_bounds__(kThreads) ActivateKernel(const __grid_constant__ Forward<T> p) {
  using A = Wide<T>;
  const int group = blockIdx.x / p.blocks;
  const int64_t start = int64_t(blockIdx.x - group * p.blocks) * kThreads * kUnroll * V;
  const int64_t base = group * p.size + start;
  auto offset = [](int k) { return (k * kThreads + threadIdx.x) * V; };
  Pack<T, V> xs[kUnroll], residuals[kUnroll];
  Each<kUnroll>([&](int k) {
    if (start + offset(k) >= p.size) return;
    xs[k] = *Packs<V>(p.x + base + offset(k));
    if (p.residual) residuals[k] = *Packs<V>(p.residual + base + offset(k));
  });
  const int first_channel = p.gain || p.bias || p.slope ? start % p.channels.value : 0;
  Each<kUnroll>([&](int k) {
    if (start + offset(k) >= p.size) return;
    A z[V], term[V];
    xs[k].To(z);
    int row = first_channel + offset(k);
    const int64_t channel = int64_t{group} * p.channels.value + p.channels.Peel(row);
    if (p.gain) {
      Load(p.gain + channel, term);
      Each<V>([&](int i) { z[i] *= term[i]; });
    }
    if (p.bias) Load(p.bias + channel, term), Each<V>([&](int i) { z[i] += term[i]; });
    if (p.residual) residuals[k].To(term), Each<V>([&](int i) { z[i] += term[i]; });
    if (p.slope) {
      Load(p.slope + channel, term);
      Each<V>([&](int i) { z[i] = z[i] >= 0 ? z[i] : z[i] * term[i]; });
    }
    p.activation.Apply(z);
    Store(p.y + base + offset(k), z);
  });
}

template <typename T>
struct Backward {
  Activation activation;
  bool from_output;
  const T *saved, *dy;  // The activation's input, or its output.
  const Wide<T>* slope;
  T* dx;
  Wide<T>* sums;  // The gradient of the slope if there is one, and otherwise of the bias.

  template <int V>
  __device__ __forceinline__ void Undo(const Wide<T> (&values)[V], Wide<T> (&gradient)[V]) const {
    from_output ? activation.BackwardFromOutput(values, gradient)
                : activation.Backward(values, gradient);
  }
};

template <typename T, int V>
__global__ void __launch_bounds__(kThreads)
    ActivateGradKernel(const __grid_constant__ Backward<T> p, int64_t size) {
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * V;
  if (at >= size) return;
  Wide<T> saved[V], gradient[V];
  Load(p.saved + at, saved), Load(p.dy + at, gradient);
  p.Undo(saved, gradient);
  Store(p.dx + at, gradient);
}

// The same, with a sum for each channel.
template <typename T, int V>
__global__ void __launch_bounds__(kColumnThreads, 1)
    ActivateGradSumKernel(const __grid_constant__ Backward<T> p,
                          const __grid_constant__ ColumnPlan plan) {
  using A = Wide<T>;
  using P = Pack<T, V>;
  const Slots<P, kRing> saveds(kSpareSlots, kRing), dys(kSpareSlots + kRing, kRing);
  for (int wave = 0; wave < plan.waves; ++wave) {
    const Column<T, V> column(plan, wave);
    A slope[V] = {}, sums[V] = {}, unused[V] = {};
    if (p.slope && column.active) Load(p.slope + column.channel, slope);
    Sweep<kRing>(
        column.steps,
        [&](int step) {
          CopyAsync(&saveds[step], Packs<V>(p.saved + column.At(step)));
          CopyAsync(&dys[step], Packs<V>(p.dy + column.At(step)));
        },
        [&](int step) {
          A saved[V], gradient[V];
          P(saveds[step]).To(saved), P(dys[step]).To(gradient);
          if (p.slope) {
            Each<V>([&](int i) {
              if (!(saved[i] >= 0)) sums[i] += gradient[i] * saved[i], gradient[i] *= slope[i];
            });
          } else {
            p.Undo(saved, gradient);
            Each<V>([&](int i) { sums[i] += gradient[i]; });
          }
          if (p.dx) Store(p.dx + column.At(step), gradient);
        });
    column.SumUnit(sums, unused);
    if (column.Leads()) Store(p.sums + column.channel, sums);
  }
}

void LaunchForward(const Call& call, const Buffer& x) {
  const int64_t channels = x.shape.back();
  const bool per_channel = call.Has("gain") || call.Has("bias") || call.Has("slope");
  Require(!per_channel || channels < 1 << 30, "there are too many channels");
  DispatchVector(call, x.type, per_channel ? channels : x.size(), [&](auto vector) {
    using T = typename decltype(vector)::Type;
    constexpr int V = vector.V;
    const int blocks = CeilDiv(x.size(), kThreads * kUnroll * V);
    const Forward<T> p = {Activation(call),
                          static_cast<const T*>(x.data),
                          call.Optional<T>("residual", x.type, x.shape),
                          call.Optional<Wide<T>>("gain", Widen(x.type), {channels}),
                          call.Optional<Wide<T>>("bias", Widen(x.type), {channels}),
                          call.Optional<Wide<T>>("slope", Widen(x.type), {channels}),
                          call.Data<T>("y", x.type, x.shape),
                          x.size(),
                          Divisor(per_channel ? channels : 1),
                          blocks};
    Launch(call, ActivateKernel<T, V>, {dim3(call.groups * blocks), kThreads}, p);
  });
}

}  // namespace

void Activate(const Call& call) { LaunchForward(call, call.Get("x", 2)); }

void ActivateInPlace(const Call& call) { LaunchForward(call, call.Get("y")); }

void ActivateGrad(const Call& call) {
  const Buffer& dy = call.Get("dy", 2);
  const int64_t rows = dy.shape[0], channels = dy.shape[1], size = call.groups * dy.size();
  const bool sums = call.Has("sums");
  Require(sums || (call.Has("dx") && !call.Has("slope")), "a result is missing");
  DispatchVector(call, dy.type, sums ? channels : size, [&](auto vector) {
    using T = typename decltype(vector)::Type;
    constexpr int V = vector.V;
    const Backward<T> p = {Activation(call),
                           call.Has("y"),
                           call.Data<T>(call.Has("y") ? "y" : "x", dy.type, dy.shape),
                           static_cast<const T*>(dy.data),
                           call.Optional<Wide<T>>("slope", Widen(dy.type), {channels}),
                           call.Optional<T>("dx", dy.type, dy.shape),
                           call.Optional<Wide<T>>("sums", Widen(dy.type), {channels})};
    if (!sums) {
      Launch(call, ActivateGradKernel<T, V>, {dim3(CeilDiv(size, kThreads * V)), kThreads}, p,
             size);
    } else if (channels > 0) {
      const ColumnPlan plan = PlanColumns(call, {call.groups, rows, channels, 1, dy.type, V,
                                                 2 + call.Has("dx"), 2, kRing, true, false});
      Launch(call, ActivateGradSumKernel<T, V>, plan.grid, p, plan);
    }
  });
}

}  // namespace jaxdnn::cuda
