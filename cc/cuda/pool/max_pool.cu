// Max pooling. Forward saves each window's winner, and backward gathers by it.

#include "common/max_pool.h"
#include "cuda/arch/indexer.cuh"
#include "cuda/pool/before_norm.cuh"
#include "cuda/runtime/dispatch.cuh"
#include "cuda/runtime/targets.h"

namespace jaxdnn::cuda {
namespace {

constexpr int kThreads = 256;

// The running maximum of a vector of channels, and who holds it.
template <typename T, int V, typename Winner,
          bool kPaired = sizeof(T) * sizeof(Winner) == 2 && V == 8>
struct Contest {
  Wide<T> best[V];
  int codes[V];

  __device__ explicit Contest(int first_code) {
    Each<V>([&](int i) { best[i] = -INFINITY, codes[i] = first_code; });
  }

  __device__ void Enter(Pack<T, V> pack, int code, bool valid) {
    Wide<T> values[V];
    pack.To(values);
    Each<V>([&](int i) {
      if (valid && Beats(values[i], best[i])) best[i] = values[i], codes[i] = code;
    });
  }

  __device__ Pack<T, V> Values() const { return Pack<T, V>::From(best); }
  __device__ Pack<Winner, V> Winners() const { return Pack<Winner, V>::From(codes); }
};

// 16-bit elements are compared two at a time, which keeps the kernel bound by memory.
template <typename T>
struct Contest<T, 8, uint8_t, true> {
  Pack<T, 8> best;
  uint32_t codes[4];

  __device__ explicit Contest(int first_code) {
    constexpr uint32_t kLowest = std::is_same_v<T, __half> ? 0xfc00fc00 : 0xff80ff80;
    Each<4>([&](int i) { best.parts[i] = kLowest, codes[i] = first_code * 0x10001; });
  }

  __device__ void Enter(Pack<T, 8> pack, int code, bool valid) {
    Each<4>([&](int i) {
      const auto value = BitCast<Pair<T>>(pack.parts[i]);
      const uint32_t wins =
          (__hgt2_mask(value, BitCast<Pair<T>>(best.parts[i])) | __hneu2_mask(value, value)) &
          (valid ? ~0u : 0);
      best.parts[i] = (pack.parts[i] & wins) | (best.parts[i] & ~wins);
      codes[i] = (code * 0x10001 & wins) | (codes[i] & ~wins);
    });
  }

  __device__ Pack<T, 8> Values() const { return best; }
  __device__ Pack<uint8_t, 8> Winners() const {
    return {{__byte_perm(codes[0], codes[1], 0x6420), __byte_perm(codes[2], codes[3], 0x6420)}};
  }
};

// A kSide other than 0 promises a square, undilated, 2-d window of that size. Its loads are
// unrolled, with clamped addresses, so that all are in flight together.
template <typename T, int V, typename Winner, int kSide, bool kFlips = false>
__global__ void __launch_bounds__(kThreads)
    MaxPoolKernel(const __grid_constant__ MaxPoolProblem p, const Indexer<4> indexer,
                  const ByChannel<Wide<T>> scale) {
  int64_t n;
  int point[4];
  if (!indexer.Locate(n, point)) return;
  const int c = point[0] * V, ow = point[1], oh = point[2], od = point[3];
  const Axis &h = p.window.h, &w = p.window.w;
  const T* image = static_cast<const T*>(p.x) + n * p.window.inputs() * p.channels + c;
  const int channels = p.channels;
  auto load = [&](int position) { return *Packs<V>(image + int64_t{position} * channels); };
  const Flip<T, V, kFlips> flip(p, scale, n, c);

  Contest<T, V, Winner> contest(0);
  if constexpr (kSide > 0) {
    const int h0 = oh * h.stride - h.low, w0 = ow * w.stride - w.low;
    contest = Contest<T, V, Winner>(Max(-h0, 0) * kSide + Max(-w0, 0));
    Pack<T, V> taps[kSide * kSide];
    Each<kSide * kSide>([&](int k) {
      taps[k] =
          load(Clamp(h0 + k / kSide, 0, h.in - 1) * w.in + Clamp(w0 + k % kSide, 0, w.in - 1));
    });
    Each<kSide * kSide>([&](int k) {
      contest.Enter(flip(taps[k]), k, h.Contains(h0 + k / kSide) && w.Contains(w0 + k % kSide));
    });
  } else {
    bool first = true;
    p.ForEachTap<Winner>(od, oh, ow, [&](int position, int code) {
      if (first) contest = Contest<T, V, Winner>(code);
      first = false;
      contest.Enter(flip(load(position)), code, true);
    });
  }
  const int64_t at = p.window.OutputAt(n, od, oh, ow) * channels + c;
  *Packs<V>(static_cast<T*>(p.y) + at) = flip(contest.Values());
  if (p.winner) *Packs<V>(static_cast<Winner*>(p.winner) + at) = contest.Winners();
}

template <typename A, int V, typename Winner>
__device__ __forceinline__ void AddWon(const A (&dy)[V], Pack<Winner, V> winners, int code,
                                       A (&sums)[V]) {
  Each<V>([&](int i) {
    bool won;
    if constexpr (Pack<Winner, V>::kInWords) {
      won = ((winners.parts[i / 4] ^ code * 0x01010101u) & 0xffu << i % 4 * 8) == 0;
    } else {
      won = winners.parts[i] == code;
    }
    if (won) sums[i] += dy[i];
  });
}

template <typename T, int V, typename Winner>
__global__ void __launch_bounds__(kThreads)
    MaxPoolGradKernel(const __grid_constant__ MaxPoolProblem p, const Indexer<4> indexer,
                      const Line<T> line) {
  int64_t n;
  int point[4];
  if (!indexer.Locate(n, point)) return;
  const int c = point[0] * V, iw = point[1], ih = point[2], id = point[3], channels = p.channels;
  const int64_t image = n * p.window.outputs() * channels + c;
  const T* dy = static_cast<const T*>(p.y) + image;
  const Winner* winner = static_cast<const Winner*>(p.winner) + image;
  Wide<T> sums[V] = {};
  p.ForEachReader<Winner>(id, ih, iw, [&](int64_t position, int code) {
    Wide<T> gradient[V];
    Load(dy + position * channels, gradient);
    AddWon(gradient, *Packs<V>(winner + position * channels), code, sums);
  });
  const int64_t at = p.window.InputAt(n, id, ih, iw) * channels + c;
  if (line.input) line.AddTo(sums, *Packs<V>(line.input + at), p, n, c);
  Store(static_cast<T*>(p.x) + at, sums);
}

// For the common square, undilated, 2-d windows. A thread takes a cell of 2 x 2 positions of the
// padded input, so it knows at compile time which tap of which window reads each.
template <typename T, int V, int kSide, int kStride, bool kAddsLine = false>
__global__ void __launch_bounds__(kThreads)
    MaxPoolCellGradKernel(const __grid_constant__ MaxPoolProblem p, const Indexer<4> indexer,
                          const Line<T> line) {
  constexpr int kBehind = (kSide - 1) / kStride, kWindows = kBehind + 2 / kStride;
  int64_t n;
  int point[4];
  if (!indexer.Locate(n, point)) return;
  const Axis &h = p.window.h, &w = p.window.w;
  const int channels = p.channels, left = 2 * point[1], top = 2 * point[2];
  const int64_t image = n * h.out * w.out * channels + point[0] * V;
  const T* dy = static_cast<const T*>(p.y) + image;
  const uint8_t* winner = static_cast<const uint8_t*>(p.winner) + image;

  const int ih = top - h.low, iw = left - w.low;
  const int64_t corner = ((n * h.in + ih) * w.in + iw) * channels + point[0] * V;
  auto place = [&](int i) { return corner + int64_t{i / 2 * w.in + i % 2} * channels; };
  auto is_inside = [&](int i) { return h.Contains(ih + i / 2) && w.Contains(iw + i % 2); };
  Pack<T, V> inputs[4] = {};
  Each<4 * kAddsLine>([&](int i) {
    if (is_inside(i)) inputs[i] = *Packs<V>(line.input + place(i));
  });

  Wide<T> sums[2][2][V] = {};
  Each<kWindows>([&](int a) {
    const int oh = top / kStride + a - kBehind;
    Each<kWindows>([&](int b) {
      const int ow = left / kStride + b - kBehind;
      const int64_t at =
          int64_t{Clamp(oh, 0, h.out - 1) * w.out + Clamp(ow, 0, w.out - 1)} * channels;
      Wide<T> gradient[V];
      Load(dy + at, gradient);
      Pack<uint8_t, V> winners = *Packs<V>(winner + at);
      const bool exists = unsigned(oh) < h.out && unsigned(ow) < w.out;
      for (auto& part : winners.parts) part = exists ? part : ~0u;
      Each<4>([&](int i) {
        const int kh = i / 2 - (a - kBehind) * kStride, kw = i % 2 - (b - kBehind) * kStride;
        if (kh >= 0 && kh < kSide && kw >= 0 && kw < kSide) {
          AddWon(gradient, winners, kh * kSide + kw, sums[i / 2][i % 2]);
        }
      });
    });
  });
  Each<4 * kAddsLine>(
      [&](int i) { line.AddTo(sums[i / 2][i % 2], inputs[i], p, n, point[0] * V); });
  Each<4>([&](int i) {
    if (is_inside(i)) Store(static_cast<T*>(p.x) + place(i), sums[i / 2][i % 2]);
  });
}

bool IsPlain2d(const MaxPoolProblem& p) {
  const auto& [d, h, w] = p.window;
  return p.by_tap && d.in == 1 && d.out == 1 && d.window == 1 && h.dilation == 1 &&
         w.dilation == 1 && h.low >= 0 && w.low >= 0 && p.window.inputs() > 0 &&
         p.window.outputs() > 0;
}

}  // namespace

void MaxPool(const Call& call) {
  const MaxPoolProblem p(call);
  DispatchVector(call, call.Get("x").type, p.channels, [&](auto vector) {
    using T = typename decltype(vector)::Type;
    constexpr int V = vector.V;
    const Axis &d = p.window.d, &h = p.window.h, &w = p.window.w;
    auto kernel = p.by_tap ? MaxPoolKernel<T, V, uint8_t, 0> : MaxPoolKernel<T, V, int32_t, 0>;
    const int side = IsPlain2d(p) && h.window == w.window ? h.window : 0;
    if constexpr (sizeof(T) < 8) {
      if (side == 2) kernel = MaxPoolKernel<T, V, uint8_t, 2>;
      if (side == 3) kernel = MaxPoolKernel<T, V, uint8_t, 3>;
    }
    const ByChannel<Wide<T>> scale(call, p, "scale");
    Require(!scale.data || (sizeof(T) == 2 && p.by_tap),
            "a scale needs half precision and a small window");
    if constexpr (sizeof(T) == 2) {
      if (scale.data) kernel = MaxPoolKernel<T, V, uint8_t, 0, true>;
      if (scale.data && side == 2) kernel = MaxPoolKernel<T, V, uint8_t, 2, true>;
      if (scale.data && side == 3) kernel = MaxPoolKernel<T, V, uint8_t, 3, true>;
    }
    const Indexer<4> indexer(p.batch, {p.channels / V, w.out, h.out, d.out});
    Launch(call, kernel, indexer.grid(kThreads), p, indexer, scale);
  });
}

void MaxPoolGrad(const Call& call) {
  const MaxPoolProblem p(call);
  Require(call.Has("winner"), "the buffer winner is missing");
  DispatchVector(call, call.Get("x").type, p.channels, [&](auto vector) {
    using T = typename decltype(vector)::Type;
    constexpr int V = vector.V;
    const Axis &d = p.window.d, &h = p.window.h, &w = p.window.w;
    const Line<T> line(call, p);
    auto launch = [&](auto kernel, int64_t width, int64_t height) {
      const Indexer<4> indexer(p.batch, {p.channels / V, width, height, d.in});
      Launch(call, kernel, indexer.grid(kThreads), p, indexer, line);
    };
    if constexpr (V >= 4) {
      auto is = [&](int side, int stride, bool adds_line = false) {
        return adds_line == bool(line.input) && IsPlain2d(p) && h.window == side &&
               w.window == side && h.stride == stride && w.stride == stride;
      };
      const int64_t across = CeilDiv(w.in + w.low, 2), down = CeilDiv(h.in + h.low, 2);
      if (is(2, 2)) return launch(MaxPoolCellGradKernel<T, V, 2, 2>, across, down);
      if (is(3, 2)) return launch(MaxPoolCellGradKernel<T, V, 3, 2>, across, down);
      if (is(3, 1)) return launch(MaxPoolCellGradKernel<T, V, 3, 1>, across, down);
      if (is(5, 1)) return launch(MaxPoolCellGradKernel<T, V, 5, 1>, across, down);
      if constexpr (sizeof(T) == 2) {
        if (is(2, 2, true)) return launch(MaxPoolCellGradKernel<T, V, 2, 2, true>, across, down);
        if (is(3, 2, true)) return launch(MaxPoolCellGradKernel<T, V, 3, 2, true>, across, down);
      }
    }
    launch(p.by_tap ? MaxPoolGradKernel<T, V, uint8_t> : MaxPoolGradKernel<T, V, int32_t>, w.in,
           h.in);
  });
}

}  // namespace jaxdnn::cuda
