// Depthwise convolution and its data gradient, with the epilogue.

#include "cuda/depthwise.cuh"
#include "cuda/indexer.cuh"
#include "cuda/lookahead.cuh"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace {

template <typename A>
struct Quad {
  A values[kQuad];
};

// Out of line, or every position of every strip would hold a copy of every activation.
template <typename A>
__device__ __noinline__ Quad<A> ActivateQuad(const Activation& activation, Quad<A> quad) {
  activation.Apply(quad.values);
  return quad;
}

// The rows of the source that one row of the result reads along an axis.
struct Rows {
  const Axis& axis;
  int index;
  bool transposed;

  __device__ Range All() const { return transposed ? axis.Readers(index) : axis.Taps(index); }
  __device__ int Tap(int i) const { return transposed ? axis.Tap(i, index) : i; }
  __device__ int Source(int i) const {
    return transposed ? i : index * axis.stride - axis.low + i * axis.dilation;
  }
  __device__ int sources() const { return transposed ? axis.out : axis.in; }
  __device__ int results() const { return transposed ? axis.in : axis.out; }
};

// At stride 1 the data gradient is a convolution with the window reversed, and shares its code.
// At other strides it is kScatter: each source reaches the results at source * stride + tap.
template <typename S, bool kScatter>
struct Layout {
  static constexpr int kResults = kScatter && S::kStride == 2 ? 8 : S::kOutputs;
  static constexpr int kBehind = (S::kTaps - 1) / 2;
  static constexpr int kSources = kScatter && S::kStride == 2 ? kResults / 2 + kBehind : S::kInputs;

  // Which source a tap joins to a result, or -1.
  static __device__ constexpr int Source(int result, int tap) {
    if (!kScatter || S::kStride == 0) return result * S::kStride + tap;
    return (result - tap) % 2 ? -1 : (result - tap) / 2 + kBehind;
  }
};

template <typename T, typename S, bool kScatter>
__global__ void __launch_bounds__(kDepthwiseThreads,
                                  sizeof(T) == 2 && S::kTaps == 3 && S::kStride == 2 ? 3 : 2)
    DepthwiseKernel(const __grid_constant__ ConvProblem p, const Indexer<5> indexer, int slab,
                    bool transposed, const Lookahead lookahead) {
  using A = Wide<T>;
  using L = Layout<S, kScatter>;
  lookahead.Prefetch();
  int64_t n;
  int point[5];
  if (!indexer.Locate(n, point)) return;
  const int channels = p.inputs, c = (point[4] * slab + point[0]) * kQuad;
  if (c >= channels) return;
  const Axis& w = p.window.w;
  const Rows depth = {p.window.d, point[3], transposed},
             height = {p.window.h, point[1], transposed};
  const int sources = transposed ? w.out : w.in, results = transposed ? w.in : w.out;
  const int spacing = S::Spacing(w);
  // Scattered strips start at even positions of the padded row.
  const int first =
      kScatter && S::kStride == 2 ? point[2] * L::kResults - w.low : S::First(w, point[2]);
  const bool reversed = transposed && !kScatter;
  const int tap_step = reversed ? -channels : channels;
  const T* source = static_cast<const T*>(transposed ? p.y : p.x) + c;
  const T* weight = static_cast<const T*>(p.w) + c + (reversed ? (w.window - 1) * channels : 0);

  A sums[L::kResults][kQuad] = {};
  auto add_row = [&](const T* row, const T* taps, int chunk) {
    const int count = S::kWhole ? S::kTaps : w.window - chunk;
    Pack<T, kQuad> packs[L::kSources], weights[S::kTaps];
    bool used[S::kTaps];
    Each<S::kTaps>([&](int k) { used[k] = k < count; });
    if constexpr (!kScatter) {
      const int low = reversed ? (w.window - 1) * w.dilation - w.low : w.low;
      const int start = first * (S::kStride ? S::kStride : w.stride) - low + chunk * w.dilation;
      LoadStrip(row, start, w.dilation, sources, channels, packs);
    } else if constexpr (S::kStride == 2) {
      LoadStrip(row, (first + w.low - chunk) / 2 - L::kBehind, 1, sources, channels, packs);
    } else {
      Each<S::kTaps>([&](int k) {
        int at = first + w.low - (chunk + k) * w.dilation;
        used[k] = used[k] && at >= 0 && w.by_stride.Peel(at) == 0 && at < sources;
        packs[k] = {};
        if (used[k]) packs[k] = *Packs<kQuad>(row + int64_t{at} * channels);
      });
    }
    Each<S::kTaps>([&](int k) {
      if (used[k]) weights[k] = *Packs<kQuad>(taps + (chunk + k) * tap_step);
    });
    A values[L::kSources][kQuad];
    Each<L::kSources>([&](int m) { packs[m].To(values[m]); });
    Each<S::kTaps>([&](int k) {
      if (!used[k]) return;
      A factors[kQuad];
      weights[k].To(factors);
      Each<L::kResults>([&](int j) {
        const int m = L::Source(j, k);
        if (m >= 0) Each<kQuad>([&](int i) { sums[j][i] += values[m][i] * factors[i]; });
      });
    });
  };

  const Range planes = depth.All(), rows = height.All();
  for (int plane = planes.begin; plane < planes.end; ++plane) {
    const int kd = depth.Tap(plane);
    const int64_t top = (n * depth.sources() + depth.Source(plane)) * height.sources();
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; ++row) {
      const int kh = height.Tap(row);
      if (kd < 0 || kh < 0) continue;
      const T* values = source + (top + height.Source(row)) * (int64_t{sources} * channels);
      const T* taps = weight + (kd * p.window.h.window + kh) * w.window * channels;
#pragma unroll 1
      for (int chunk = 0; chunk < (S::kWhole ? 1 : w.window); chunk += S::kTaps) {
        add_row(values, taps, chunk);
      }
    }
  }

  const int64_t row_start =
      ((n * depth.results() + point[3]) * height.results() + point[1]) * results * channels + c;
  if (p.gain) {
    A gain[kQuad];
    Load(static_cast<const A*>(p.gain) + c, gain);
    Each<L::kResults>([&](int j) { Each<kQuad>([&](int i) { sums[j][i] *= gain[i]; }); });
  }
  if (p.bias) {
    A bias[kQuad];
    Load(static_cast<const A*>(p.bias) + c, bias);
    Each<L::kResults>([&](int j) { Each<kQuad>([&](int i) { sums[j][i] += bias[i]; }); });
  }
  if (p.residual) {
    Pack<T, kQuad> packs[L::kResults];
    LoadStrip(static_cast<const T*>(p.residual) + row_start, first, spacing, results, channels,
              packs);
    Each<L::kResults>([&](int j) {
      A residual[kQuad];
      packs[j].To(residual);
      Each<kQuad>([&](int i) { sums[j][i] += residual[i]; });
    });
  }
  if (p.activation.kind != Activation::kNone) {
    Each<L::kResults>([&](int j) {
      const Quad<A> quad =
          ActivateQuad<A>(p.activation, {{sums[j][0], sums[j][1], sums[j][2], sums[j][3]}});
      Each<kQuad>([&](int i) { sums[j][i] = quad.values[i]; });
    });
  }
  T* result = static_cast<T*>(transposed ? p.x : p.y) + row_start + int64_t{first} * channels;
  const int64_t step = int64_t{spacing} * channels;
  Each<L::kResults>([&](int j) {
    if (unsigned(first + j * spacing) < results) Store(result + j * step, sums[j]);
  });
}

void Run(const Call& call, bool transposed) {
  for (int64_t group = 0; group < call.groups; ++group) {
    const ConvProblem p(call, transposed ? ConvPass::kDx : ConvPass::kY, group);
    Require(p.window.taps() * p.inputs < kLongestAxis, "the weight is too large");
    DispatchDepthwise(call, p, [&](auto tag, auto strip) {
      using T = typename decltype(tag)::Type;
      using S = decltype(strip);
      if (TryRolling(call, p, transposed) || (transposed && TryCells(call, p))) return;
      const Axis &d = p.window.d, &h = p.window.h, &w = p.window.w;
      auto results = [&](const Axis& axis) -> int64_t { return transposed ? axis.in : axis.out; };
      auto kernel = DepthwiseKernel<T, S, false>;
      int64_t strips = S::Count(w, results(w));
      if constexpr (S::kStride != 1) {
        if (transposed) kernel = DepthwiseKernel<T, S, true>;
        if (transposed && S::kStride == 2)
          strips = CeilDiv(w.in + w.low, Layout<S, true>::kResults);
      }
      // A block holds a slab of channels of neighbouring rows, which share their sources in L1.
      const int64_t quads = p.inputs / kQuad, slab = PartSize(quads, h.window > 1 ? 40 : 256);
      const Indexer<5> indexer(p.batch,
                               {slab, results(h), strips, results(d), CeilDiv(quads, slab)});
      const Grid grid = indexer.grid(kDepthwiseThreads);
      const Lookahead lookahead(transposed ? p.y : p.x, call.Get(transposed ? "y" : "x").bytes(),
                                grid);
      Launch(call, kernel, grid, p, indexer, slab, transposed, lookahead);
    });
  }
}

}  // namespace

void Depthwise(const Call& call) { Run(call, false); }
void DepthwiseDx(const Call& call) { Run(call, true); }

}  // namespace jaxdnn::cuda
