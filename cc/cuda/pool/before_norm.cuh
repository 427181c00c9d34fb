// What a max pool does for the norm that it has changed places with.
// jaxdnn/_ops/pool/before_norm.py explains that.

#pragma once

#include "common/max_pool.h"
#include "cuda/arch/pack.cuh"

namespace jaxdnn::cuda {

// An optional array with a value for each channel, and perhaps a row of those for each sample.
template <typename A>
struct ByChannel {
  const A* data = nullptr;
  int64_t samples_per_row = 1;

  ByChannel(const Call& call, const MaxPoolProblem& p, const std::string& name) {
    const Buffer* given = call.Find(name);
    if (!given) return;
    const Buffer& x = call.Get("x");
    const bool by_sample = given->shape.size() == 2;
    data = call.Data<A>(name, Widen(x.type),
                        by_sample ? Shape{x.shape[0], p.channels} : Shape{p.channels});
    samples_per_row = by_sample ? 1 : x.shape[0];
  }

  template <int V>
  __device__ void Get(const MaxPoolProblem& p, int64_t n, int channel, A (&values)[V]) const {
    const int64_t row = n < samples_per_row ? 0 : n / samples_per_row;
    Load(data + row * p.channels + channel, values);
  }
};

// Negates the channels whose scale is negative.
template <typename T, int V, bool kActive>
struct Flip {
  using Bits = std::conditional_t<sizeof(Pack<T, V>) < 4, Pack<uint16_t, 1>,
                                  Pack<uint32_t, Max<int>(sizeof(Pack<T, V>) / 4, 1)>>;
  Bits signs;

  __device__ Flip(const MaxPoolProblem& p, const ByChannel<Wide<T>>& scale, int64_t n,
                  int channel) {
    if constexpr (kActive) {
      Wide<T> zeros[V];
      scale.Get(p, n, channel, zeros);
      Each<V>([&](int i) { zeros[i] = zeros[i] < 0 ? -0.0 : 0.0; });
      signs = BitCast<Bits>(Pack<T, V>::From(zeros));
    }
  }

  __device__ Pack<T, V> operator()(Pack<T, V> pack) const {
    if constexpr (!kActive) return pack;
    Bits bits = BitCast<Bits>(pack);
    Each<Bits::kParts>([&](int i) { bits.parts[i] ^= signs.parts[i]; });
    return BitCast<Pack<T, V>>(bits);
  }
};

// The gradient of the norm's statistics, offset + slope * input, which dx starts from.
template <typename T>
struct Line {
  const T* input = nullptr;
  ByChannel<Wide<T>> offset, slope;

  Line(const Call& call, const MaxPoolProblem& p)
      : offset(call, p, "offset"), slope(call, p, "slope") {
    const Buffer& x = call.Get("x");
    if (!call.Has("input")) return;
    Require(offset.data && slope.data, "the buffer input needs an offset and a slope");
    input = call.Data<T>("input", x.type, x.shape);
  }

  template <int V>
  __device__ void AddTo(Wide<T> (&sums)[V], Pack<T, V> pack, const MaxPoolProblem& p, int64_t n,
                        int channel) const {
    Wide<T> x[V], offsets[V], slopes[V];
    pack.To(x);
    offset.Get(p, n, channel, offsets);
    slope.Get(p, n, channel, slopes);
    Each<V>([&](int i) { sums[i] += offsets[i] + slopes[i] * x[i]; });
  }
};

}  // namespace jaxdnn::cuda
