// The data gradient of a 3x3 depthwise convolution at stride 2. A thread takes a cell of 2 x 2
// positions of the padded input, so it knows at compile time which tap of which window reads each.

#include "variant.cuh"

namespace jaxdnn::cuda {

__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    DepthwiseCellKernel(const __grid_constant__ Parameters p) {
  p.lookahead.Prefetch();
  int64_t n;
  int point[3];
  if (!p.indexer.Locate(n, point)) return;
  const Axis &h = p.window.h, &w = p.window.w;
  const int channels = p.channels, c = point[0] * V, ow = point[1], oh = point[2];
  const T* dy = p.source + ((n * h.out + oh) * w.out + ow) * channels + c;
  const T* weights = p.w + c;

  // Window i lies i / 2 above and i % 2 to the left of the one that starts at the cell.
  Pack<T, V> windows[4] = {};
  Each<4>([&](int i) {
    if (unsigned(oh - i / 2) < h.out && unsigned(ow - i % 2) < w.out) {
      windows[i] = *Packs<V>(dy - int64_t{i / 2 * w.out + i % 2} * channels);
    }
  });
  const int ih = 2 * oh - h.low, iw = 2 * ow - w.low;
  const auto by_channel = p.epilogue.LoadChannels<V>(c);
  const int64_t corner = ((n * h.in + ih) * w.in + iw) * channels + c;
  auto place = [&](int at) { return corner + int64_t{at / 2 * w.in + at % 2} * channels; };
  auto is_inside = [&](int at) { return h.Contains(ih + at / 2) && w.Contains(iw + at % 2); };
  Epilogue::Inputs<V> inputs[4] = {};
  Each<4>([&](int at) {
    if (!is_inside(at)) return;
    inputs[at] = p.epilogue.Fetch<V>(place(at));
    // A sector of the mask serves 32 threads.
    const bool asks = Epilogue::kTensors > 0 || (threadIdx.x % 8 == 0 && at % 2 == 0);
    if (asks && place(at) + p.ahead < p.size) p.epilogue.Prefetch(place(at) + p.ahead);
  });
  Each<4>([&](int at) {
    float sums[V] = {};
    Each<4>([&](int i) {
      const int kh = at / 2 + i / 2 * 2, kw = at % 2 + i % 2 * 2;
      if (kh > 2 || kw > 2) return;
      float gradient[V], weight[V];
      windows[i].To(gradient);
      Load(weights + (3 * kh + kw) * channels, weight);
      Each<V>([&](int j) { sums[j] += gradient[j] * weight[j]; });
    });
    if (is_inside(at)) p.epilogue.Write(place(at), Epilogue::Apply(sums, inputs[at], by_channel));
  });
}

}  // namespace jaxdnn::cuda
