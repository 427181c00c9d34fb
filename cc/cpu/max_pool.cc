// Max pooling on the CPU, vectorised over channels.

#include "common/max_pool.h"

#include <algorithm>

#include "cpu/targets.h"
#include "cpu/types.h"

namespace jaxdnn::cpu {
namespace {

// Calls f(sample, d, h, w, flat index) for each position of each image.
template <typename F>
void ForEachPosition(int64_t batch, int depth, int height, int width, F f) {
  for (int64_t n = 0, at = 0; n < batch; ++n) {
    for (int d = 0; d < depth; ++d) {
      for (int h = 0; h < height; ++h) {
        for (int w = 0; w < width; ++w) f(n, d, h, w, at++);
      }
    }
  }
}

template <typename T, typename Winner>
void Forward(const MaxPoolProblem& p) {
  using A = Wide<T>;
  const int64_t channels = p.channels;
  std::vector<A> best(channels);
  std::vector<int> codes(channels);
  const auto& [d, h, w] = p.window;
  ForEachPosition(p.batch, d.out, h.out, w.out, [&](int64_t n, int od, int oh, int ow, int64_t at) {
    const T* image = static_cast<const T*>(p.x) + n * p.window.inputs() * channels;
    bool first = true;
    p.ForEachTap<Winner>(od, oh, ow, [&](int position, int code) {
      const T* pixel = image + position * channels;
      for (int64_t c = 0; c < channels; ++c) {
        const bool wins = first | Beats(A(pixel[c]), best[c]);
        best[c] = wins ? A(pixel[c]) : best[c];
        codes[c] = wins ? code : codes[c];
      }
      first = false;
    });
    for (int64_t c = 0; c < channels; ++c) static_cast<T*>(p.y)[at * channels + c] = T(best[c]);
    if (p.winner)
      std::copy_n(codes.begin(), channels, static_cast<Winner*>(p.winner) + at * channels);
  });
}

template <typename T, typename Winner>
void Backward(const MaxPoolProblem& p) {
  using A = Wide<T>;
  const int64_t channels = p.channels;
  std::vector<A> sums(channels);
  const auto& [d, h, w] = p.window;
  ForEachPosition(p.batch, d.in, h.in, w.in, [&](int64_t n, int id, int ih, int iw, int64_t at) {
    std::fill(sums.begin(), sums.end(), 0);
    p.ForEachReader<Winner>(id, ih, iw, [&](int64_t position, int code) {
      const int64_t offset = (n * p.window.outputs() + position) * channels;
      const T* dy = static_cast<const T*>(p.y) + offset;
      const Winner* winner = static_cast<const Winner*>(p.winner) + offset;
      for (int64_t c = 0; c < channels; ++c) {
        const A gradient = A(dy[c]);
        sums[c] += winner[c] == code ? gradient : 0;
      }
    });
    for (int64_t c = 0; c < channels; ++c) static_cast<T*>(p.x)[at * channels + c] = T(sums[c]);
  });
}

}  // namespace

void MaxPool(const Call& call) {
  const MaxPoolProblem problem(call);
  DispatchFloat(call.Get("x").type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    problem.by_tap ? Forward<T, uint8_t>(problem) : Forward<T, int32_t>(problem);
  });
}

void MaxPoolGrad(const Call& call) {
  const MaxPoolProblem problem(call);
  Require(call.Has("winner"), "the buffer winner is missing");
  DispatchFloat(call.Get("x").type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    problem.by_tap ? Backward<T, uint8_t>(problem) : Backward<T, int32_t>(problem);
  });
}

}  // namespace jaxdnn::cpu
