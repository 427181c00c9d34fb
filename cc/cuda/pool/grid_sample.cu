// Samples images at the points of a grid. A team of neighbouring threads shares a point, and its
// members take turns along the channels. The gradient of x is added up with atomics.

#include "common/grid_sample.h"
#include "cuda/arch/indexer.cuh"
#include "cuda/runtime/dispatch.cuh"
#include "cuda/runtime/targets.h"

namespace jaxdnn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSectorBytes = 32;

// Every member works out the stencil again, so a team is no larger than it takes to read whole
// sectors. Its size is a power of two, which keeps it inside a warp.
template <typename T>
int TeamSize(const GridProblem<Wide<T>>& p) {
  const int64_t most = p.planar ? 1 : Min<int64_t>(p.channels, kSectorBytes / sizeof(T));
  int size = 1;
  while (2 * size <= most) size *= 2;
  return size;
}

// The length of x is its number of pixels, and that of y its number of points.
struct Strides {
  int64_t sample, position, channel;

  template <typename A>
  __device__ Strides(const GridProblem<A>& p, int64_t length)
      : sample(length * p.channels),
        position(p.planar ? 1 : p.channels),
        channel(p.planar ? length : 1) {}

  __device__ int64_t At(int64_t n, int i, int64_t c) const {
    return n * sample + c * channel + i * position;
  }
};

template <typename Stencil, typename A>
__device__ __forceinline__ Stencil StencilOf(const GridProblem<A>& p, const A* point) {
  typename Stencil::Taps taps[Stencil::kAxes];
  Each<Stencil::kAxes>([&](int a) { taps[a] = {p.axes[a], p.padding, point[a]}; });
  return {p.axes, taps};
}

template <typename T, typename Stencil>
__global__ void __launch_bounds__(kThreads)
    SampleKernel(const __grid_constant__ GridProblem<Wide<T>> p, const Indexer<2> indexer, int team,
                 const T* __restrict__ x, T* __restrict__ y) {
  using A = Wide<T>;
  int64_t n;
  int place[2];
  if (!indexer.Locate(n, place)) return;
  const int member = place[0], point = place[1];
  const Strides in(p, p.pixels), out(p, p.points);
  const auto stencil = StencilOf<Stencil>(p, p.grid + (n * p.points + point) * Stencil::kAxes);
#pragma unroll 1
  for (int64_t c = member; c < p.channels; c += team) {
    A sum = 0;
    Each<Stencil::kTaps>([&](int k) {
      const int offset = stencil.offset[k];
      sum += stencil.weight[k] * (offset < 0 ? A(0) : A(x[in.At(n, offset, c)]));
    });
    y[out.At(n, point, c)] = T(sum);
  }
}

// Either gradient may be absent. dx starts as zeros.
template <typename T, typename Stencil>
__global__ void __launch_bounds__(kThreads)
    SampleGradKernel(const __grid_constant__ GridProblem<Wide<T>> p, const Indexer<2> indexer,
                     int team, const T* __restrict__ x, const T* __restrict__ dy, Wide<T>* dx,
                     Wide<T>* dgrid) {
  using A = Wide<T>;
  int64_t n;
  int place[2];
  if (!indexer.Locate(n, place)) return;
  const int member = place[0], point = place[1];
  const Strides in(p, p.pixels), out(p, p.points);
  const int64_t coordinates = (n * p.points + point) * Stencil::kAxes;
  const auto stencil = StencilOf<Stencil>(p, p.grid + coordinates);
  constexpr bool kHasSlopes = Stencil::kTaps > 1;
  A dots[Stencil::kTaps] = {};
#pragma unroll 1
  for (int64_t c = member; c < p.channels; c += team) {
    const A seed = A(dy[out.At(n, point, c)]);
    Each<Stencil::kTaps>([&](int k) {
      const bool inside = stencil.offset[k] >= 0;
      const int64_t at = in.At(n, stencil.offset[k], c);
      if (kHasSlopes && dgrid) dots[k] += seed * (inside ? A(x[at]) : A(0));
      if (inside && dx) atomicAdd(dx + at, stencil.weight[k] * seed);
    });
  }
  if (!dgrid) return;
  const unsigned members = ((1u << team) - 1) << (threadIdx.x % 32 - member);
  Each<Stencil::kAxes>([&](int a) {
    A sum = 0;
    if (kHasSlopes) Each<Stencil::kTaps>([&](int k) { sum += stencil.slope[a][k] * dots[k]; });
    for (int step = 1; step < team; step *= 2) sum += __shfl_xor_sync(members, sum, step);
    if (member == 0) dgrid[coordinates + a] = sum;
  });
}

}  // namespace

void GridSample(const Call& call) {
  const Buffer& x = call.Get("x");
  DispatchFloat(x.type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const GridProblem<Wide<T>> p(call, "y");
    const int team = TeamSize<T>(p);
    const Indexer<2> indexer(p.samples, {team, p.points});
    p.Dispatch([&](auto stencil) {
      Launch(call, SampleKernel<T, typename decltype(stencil)::Type>, indexer.grid(kThreads), p,
             indexer, team, static_cast<const T*>(x.data), static_cast<T*>(call.Get("y").data));
    });
  });
}

void GridSampleGrad(const Call& call) {
  const Buffer& x = call.Get("x");
  DispatchFloat(x.type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    using A = Wide<T>;
    const GridProblem<A> p(call, "dy");
    const T* dy = static_cast<const T*>(call.Get("dy").data);
    A* dx = call.Optional<A>("dx", Widen(x.type), x.shape);
    A* dgrid = call.Optional<A>("dgrid", Widen(x.type), call.Get("grid").shape);
    const int team = TeamSize<T>(p);
    const Indexer<2> indexer(p.samples, {team, p.points});
    if (dx) Fill(call, call.Get("dx"), 0);
    p.Dispatch([&](auto stencil) {
      Launch(call, SampleGradKernel<T, typename decltype(stencil)::Type>, indexer.grid(kThreads), p,
             indexer, team, static_cast<const T*>(x.data), dy, dx, dgrid);
    });
  });
}

}  // namespace jaxdnn::cuda
