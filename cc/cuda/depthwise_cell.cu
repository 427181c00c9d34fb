// The data gradient of a 3x3 depthwise convolution at stride 2. A thread takes a cell of 2 x 2
// positions of the padded input, so it knows at compile time which tap of which window reads each.

#include "cuda/depthwise.cuh"
#include "cuda/indexer.cuh"
#include "cuda/lookahead.cuh"

namespace jaxdnn::cuda {
namespace {

template <typename T, int V>
__global__ void __launch_bounds__(kDepthwiseThreads, 3)
    DepthwiseCellKernel(const __grid_constant__ ConvProblem p, const Indexer<3> indexer,
                        const Lookahead lookahead) {
  lookahead.Prefetch();
  int64_t n;
  int point[3];
  if (!indexer.Locate(n, point)) return;
  const Axis &h = p.window.h, &w = p.window.w;
  const int channels = p.inputs, c = point[0] * V, ow = point[1], oh = point[2];
  const T* dy = static_cast<const T*>(p.y) + ((n * h.out + oh) * w.out + ow) * channels + c;
  const T* weights = static_cast<const T*>(p.w) + c;

  // Window i lies i / 2 above and i % 2 to the left of the one that starts at the cell.
  Pack<T, V> windows[4] = {};
  Each<4>([&](int i) {
    if (unsigned(oh - i / 2) < h.out && unsigned(ow - i % 2) < w.out) {
      windows[i] = *Packs<V>(dy - int64_t{i / 2 * w.out + i % 2} * channels);
    }
  });
  const int ih = 2 * oh - h.low, iw = 2 * ow - w.low;
  T* dx = static_cast<T*>(p.x) + ((n * h.in + ih) * w.in + iw) * channels + c;
  Each<4>([&](int at) {
    float sums[V] = {};
    Each<4>([&](int i) {
      const int kh = at / 2 + i / 2 * 2, kw = at % 2 + i % 2 * 2;
      if (kh > 2 || kw > 2) return;
      float gradient[V], weight[V];
      windows[i].To(gradient), Load(weights + (3 * kh + kw) * channels, weight);
      Each<V>([&](int j) { sums[j] += gradient[j] * weight[j]; });
    });
    if (h.Contains(ih + at / 2) && w.Contains(iw + at % 2)) {
      Store(dx + int64_t{at / 2 * w.in + at % 2} * channels, sums);
    }
  });
}

}  // namespace

bool TryCells(const Call& call, const ConvProblem& p) {
  const auto& [d, h, w] = p.window;
  auto fits = [](const Axis& a) {
    return a.window == 3 && a.stride == 2 && a.dilation == 1 && a.low >= 0;
  };
  const Buffer& dy = call.Get("y");
  const bool bare = !p.bias && !p.residual && p.activation.kind == Activation::kNone;
  if (!(fits(h) && fits(w) && d.in == 1 && d.out == 1 && d.window == 1 && d.low == 0 && bare) ||
      dy.type == DType::kF64 || p.inputs * SizeOf(dy.type) % 16) {
    return false;
  }
  DispatchFloat(dy.type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (sizeof(T) < 8) {
      constexpr int V = 16 / sizeof(T);
      const Indexer<3> indexer(p.batch,
                               {p.inputs / V, CeilDiv(w.in + w.low, 2), CeilDiv(h.in + h.low, 2)});
      const Grid grid = indexer.grid(kDepthwiseThreads);
      Launch(call, DepthwiseCellKernel<T, V>, grid, p, indexer, Lookahead(p.y, dy.bytes(), grid));
    }
  });
  return true;
}

}  // namespace jaxdnn::cuda
