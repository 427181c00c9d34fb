// Max pooling, vectorised over channels.

#include "common/max_pool.h"

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/targets.h"

namespace jaxdnn::cpu {
namespace {

// An integer as wide as A, which is what its comparisons give.
template <typename A>
using Code = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;

struct Term {
  int64_t offset;
  int code;
};

template <typename A, typename Winner>
void Contest(const MaxPoolProblem& p, const A* image, const Term* terms, int count, int64_t at) {
  ForEachBlock<A>(p.channels, [&](int64_t c, auto vectors, auto lanes) JAXDNN_LAMBDA {
    constexpr int kVectors = vectors;
    Vector<A> best[kVectors];
    Vector<Code<A>> codes[kVectors];
    Each<kVectors>([&](auto v) JAXDNN_LAMBDA {
      best[v] = Vector<A>{} - A(INFINITY),
      codes[v] = Vector<Code<A>>{} + (count ? terms[0].code : 0);
    });
    for (int k = 0; k < count; ++k) {
      const Vector<Code<A>> code = Vector<Code<A>>{} + terms[k].code;
      Each<kVectors>([&](auto v) JAXDNN_LAMBDA {
        const Vector<A> value = Load(image + terms[k].offset + c + v * kLanes<A>, lanes);
        const auto wins = (value > best[v]) | (value != value);  // As in Beats.
        best[v] = wins ? value : best[v], codes[v] = wins ? code : codes[v];
      });
    }
    Code<A> wide[kVectors * kLanes<A>];
    Each<kVectors>([&](auto v) JAXDNN_LAMBDA {
      Store(static_cast<A*>(p.y) + at + c + v * kLanes<A>, best[v], lanes);
      Store(wide + v * kLanes<A>, codes[v]);
    });
    if (!p.winner) return;
    Winner* winners = static_cast<Winner*>(p.winner) + at + c;
    const int size = kVectors * lanes;
    JAXDNN_EACH_LANE
    for (int i = 0; i < size; ++i) winners[i] = wide[i];
  });
}

template <typename A, typename Winner>
void Forward(const Call& call, const MaxPoolProblem& p) {
  const Axis &d = p.window.d, &h = p.window.h, &w = p.window.w;
  ParallelFor(
      call, p.batch * d.out * h.out, 4 * w.out * p.channels, [&](int64_t begin, int64_t end) {
        std::vector<Term> terms;
        for (int64_t row = begin; row < end; ++row) {
          const A* image =
              static_cast<const A*>(p.x) + row / h.out / d.out * p.window.inputs() * p.channels;
          const int od = row / h.out % d.out, oh = row % h.out;
          for (int ow = 0; ow < w.out; ++ow) {
            size_t count = 0;
            p.ForEachTap<Winner>(od, oh, ow, [&](int position, int code) JAXDNN_LAMBDA {
              if (count == terms.size()) terms.resize(2 * count + 1);
              terms[count].offset = position * p.channels, terms[count++].code = code;
            });
            Contest<A, Winner>(p, image, terms.data(), count, (row * w.out + ow) * p.channels);
          }
        }
      });
}

// A task has some channels of one image to itself, so it can scatter, and in a fixed order.
template <typename A, typename Winner>
void Backward(const Call& call, const MaxPoolProblem& p) {
  const Window& window = p.window;
  const int64_t channels = p.channels, inputs = window.inputs();
  if (p.batch * channels == 0) return;
  const int64_t slab = 16 * CeilDiv(channels, 16 * CeilDiv(call.threads, p.batch)),
                slabs = CeilDiv(channels, slab);
  int64_t reaches[256] = {};  // Of each tap, from its window's corner.
  for (int tap = 0; sizeof(Winner) == 1 && tap < window.taps(); ++tap) {
    const int kw = tap % window.w.window, kh = tap / window.w.window % window.h.window,
              kd = tap / window.w.window / window.h.window;
    reaches[tap] =
        window.InputAt(0, kd * window.d.dilation, kh * window.h.dilation, kw * window.w.dilation);
  }
  ParallelFor(call, p.batch * slabs, (inputs + 4 * window.outputs()) * Min(channels, slab),
              [&](int64_t begin, int64_t end) {
                for (int64_t task = begin; task < end; ++task) {
                  const int64_t first = task % slabs * slab, width = Min(channels - first, slab);
                  A* dx = static_cast<A*>(p.x) + task / slabs * inputs * channels + first;
                  if (slabs == 1) std::fill_n(dx, inputs * channels, 0);
                  for (int64_t i = 0; slabs > 1 && i < inputs; ++i)
                    std::fill_n(dx + i * channels, width, 0);
                  int64_t at = task / slabs * window.outputs() * channels + first;
                  for (int od = 0; od < window.d.out; ++od) {
                    for (int oh = 0; oh < window.h.out; ++oh) {
                      for (int ow = 0; ow < window.w.out; ++ow, at += channels) {
                        const int64_t corner = window.InputAt(
                            0, window.d.Start(od), window.h.Start(oh), window.w.Start(ow));
                        const A* dy = static_cast<const A*>(p.y) + at;
                        const Winner* winners = static_cast<const Winner*>(p.winner) + at;
                        for (int64_t c = 0; c < width; ++c) {
                          const int64_t position = sizeof(Winner) == 1
                                                       ? corner + reaches[uint8_t(winners[c])]
                                                       : winners[c];
                          if (uint64_t(position) < uint64_t(inputs))
                            dx[position * channels + c] += dy[c];
                        }
                      }
                    }
                  }
                }
              });
}

}  // namespace

void MaxPool(const Call& call) {
  const MaxPoolProblem p(call);
  DispatchWide(call.Get("x").type, [&](auto zero) {
    using A = decltype(zero);
    p.by_tap ? Forward<A, uint8_t>(call, p) : Forward<A, int32_t>(call, p);
  });
}

void MaxPoolGrad(const Call& call) {
  const MaxPoolProblem p(call);
  Require(call.Has("winner"), "the buffer winner is missing");
  DispatchWide(call.Get("x").type, [&](auto zero) {
    using A = decltype(zero);
    p.by_tap ? Backward<A, uint8_t>(call, p) : Backward<A, int32_t>(call, p);
  });
}

}  // namespace jaxdnn::cpu
