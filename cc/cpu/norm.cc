// Batch and group norm on the CPU. Sums are kept in double.

#include "common/norm.h"

#include <algorithm>
#include <numeric>

#include "cpu/targets.h"
#include "cpu/types.h"

namespace jaxdnn::cpu {
namespace {

// Rows are worked on in spans of this many channels, which the compiler vectorises.
constexpr int kSpan = 16;

using Sums = std::vector<double>;

// Replaces each sum by the mean of its run of `pooled` channels.
void Average(Sums& sums, int64_t pooled, int64_t rows) {
  for (auto run = sums.begin(); run != sums.end(); run += pooled) {
    std::fill_n(run, pooled, std::accumulate(run, run + pooled, 0.0) / (pooled * rows));
  }
}

// Calls f(offset in x, first channel, width) for each span of a sample.
template <typename T, typename F>
void ForEachSpan(const NormProblem<T>& p, int64_t sample, F f) {
  for (int64_t row = sample * p.rows; row < (sample + 1) * p.rows; ++row) {
    int64_t c = 0;
    for (; c + kSpan <= p.channels; c += kSpan) {
      f(row * p.channels + c, c, std::integral_constant<int, kSpan>());
    }
    if (c < p.channels) f(row * p.channels + c, c, static_cast<int>(p.channels - c));
  }
}

// The per-channel terms of z = (x - mean) * gain + bias + residual.
template <typename T>
struct Affine {
  using A = Wide<T>;
  const NormProblem<T>& p;
  const A* mean;
  std::vector<A> rstd, gain, bias;

  Affine(const NormProblem<T>& problem, int64_t sample)
      : p(problem), mean(p.mean + sample * p.channels) {
    for (int64_t i = sample * p.channels; i < (sample + 1) * p.channels; ++i) {
      rstd.push_back(p.InverseStd(p.var[i]));
      gain.push_back(rstd.back() * p.Scale(i));
      bias.push_back(p.Bias(i));
    }
  }

  A Centred(int64_t at, int64_t c) const { return A(p.x[at]) - mean[c]; }

  template <typename Width>
  void Apply(int64_t at, int64_t c, Width width, A (&z)[kSpan]) const {
    for (int i = 0; i < width; ++i) z[i] = Centred(at + i, c + i) * gain[c + i] + bias[c + i];
    if (!p.residual) return;
    for (int i = 0; i < width; ++i) z[i] += A(p.residual[at + i]);
  }
};

template <typename T>
void Measure(const NormProblem<T>& p, int64_t sample) {
  using A = Wide<T>;
  // Measuring from an element of the run makes a constant's mean exact.
  Sums mean(p.channels), gaps(p.channels), squares(p.channels);
  for (int64_t c = 0; c < p.channels && p.rows > 0; ++c) {
    mean[c] = A(p.x[sample * p.rows * p.channels + c - c % p.pooled]);
  }
  ForEachSpan(p, sample, [&](int64_t at, int64_t c, auto width) {
    for (int i = 0; i < width; ++i) gaps[c + i] += A(p.x[at + i]) - mean[c + i];
  });
  Average(gaps, p.pooled, p.rows);
  for (int64_t c = 0; c < p.channels; ++c) mean[c] += gaps[c];
  ForEachSpan(p, sample, [&](int64_t at, int64_t c, auto width) {
    for (int i = 0; i < width; ++i) {
      const double gap = A(p.x[at + i]) - mean[c + i];
      squares[c + i] += gap * gap;
    }
  });
  Average(squares, p.pooled, p.rows);
  std::copy(mean.begin(), mean.end(), p.mean + sample * p.channels);
  std::copy(squares.begin(), squares.end(), p.var + sample * p.channels);
}

template <typename T>
void Forward(const NormForward<T>& p, int64_t sample) {
  if (p.measure) Measure(p, sample);
  if (!p.y) return;
  const Affine<T> affine(p, sample);
  ForEachSpan(p, sample, [&](int64_t at, int64_t c, auto width) {
    Wide<T> z[kSpan] = {};
    affine.Apply(at, c, width, z);
    for (int first = 0; p.mask && first < width; first += kMaskBits<T>) {
      uint8_t bits = 0;
      for (int i = 0; i < kMaskBits<T>; ++i) bits |= (z[first + i] > 0) << i;
      p.mask[(at + first) / kMaskBits<T>] = bits;
    }
    p.activation.Apply(z);
    for (int i = 0; i < width; ++i) p.y[at + i] = T(z[i]);
  });
}

template <typename T>
void Backward(const NormBackward<T>& p, int64_t sample) {
  using A = Wide<T>;
  const Affine<T> affine(p, sample);
  auto read_dz = [&](int64_t at, int64_t c, auto width, A(&dz)[kSpan]) {
    for (int i = 0; i < width; ++i) dz[i] = A(p.dy[at + i]);
    if (p.mask) {
      const uint8_t* mask = p.mask + at / kMaskBits<T>;
      for (int i = 0; i < width; ++i) {
        dz[i] = mask[i / kMaskBits<T>] >> i % kMaskBits<T> & 1 ? dz[i] : 0;
      }
    } else if (p.activation.kind != Activation::kNone) {
      A z[kSpan] = {};
      affine.Apply(at, c, width, z);
      p.activation.Backward(z, dz);
    }
  };

  const int64_t first = sample * p.channels;
  Sums offset(p.channels), slope(p.channels);
  if (p.offset) {
    std::copy_n(p.offset + first, p.channels, offset.begin());
    std::copy_n(p.slope + first, p.channels, slope.begin());
  } else {
    ForEachSpan(p, sample, [&](int64_t at, int64_t c, auto width) {
      A dz[kSpan] = {};
      read_dz(at, c, width, dz);
      for (int i = 0; i < width; ++i) offset[c + i] += dz[i];
      for (int i = 0; i < width; ++i) slope[c + i] += dz[i] * affine.Centred(at + i, c + i);
      for (int i = 0; p.dz && i < width; ++i) p.dz[at + i] = T(dz[i]);
    });
    for (int64_t c = 0; c < p.channels; ++c) {
      p.dbias[first + c] = offset[c];
      p.dscale[first + c] = slope[c] *= affine.rstd[c];
      offset[c] *= p.Scale(first + c);
      slope[c] *= p.Scale(first + c);
    }
    Average(offset, p.pooled, p.rows);
    Average(slope, p.pooled, p.rows);
  }
  if (!p.dx) return;

  std::vector<A> shift(p.channels), tilt(p.channels);
  for (int64_t c = 0; c < p.channels; ++c) {
    shift[c] = offset[c] * affine.rstd[c];
    tilt[c] = slope[c] * affine.rstd[c] * affine.rstd[c];
  }
  ForEachSpan(p, sample, [&](int64_t at, int64_t c, auto width) {
    A dx[kSpan] = {};
    read_dz(at, c, width, dx);
    for (int i = 0; i < width; ++i) dx[i] *= affine.gain[c + i];
    for (int i = 0; !p.frozen && i < width; ++i) {
      dx[i] -= shift[c + i] + tilt[c + i] * affine.Centred(at + i, c + i);
    }
    for (int i = 0; i < width; ++i) p.dx[at + i] = T(dx[i]);
  });
}

}  // namespace

void Norm(const Call& call) {
  DispatchFloat(call.Get("x").type, [&](auto tag) {
    const NormForward<typename decltype(tag)::Type> problem(call);
    for (int64_t sample = 0; sample < problem.samples; ++sample) Forward(problem, sample);
  });
}

void NormGrad(const Call& call) {
  DispatchFloat(call.Get("x").type, [&](auto tag) {
    const NormBackward<typename decltype(tag)::Type> problem(call);
    for (int64_t sample = 0; sample < problem.samples; ++sample) Backward(problem, sample);
  });
}

}  // namespace jaxdnn::cpu
