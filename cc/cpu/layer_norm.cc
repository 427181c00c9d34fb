// Layer norm, vectorised along the rows. With the flag `rms`, the mean is taken to be 0.

#include "common/layer_norm.h"

#include "cpu/epilogue.h"
#include "cpu/partial_sums.h"
#include "cpu/row.h"
#include "cpu/targets.h"

namespace jaxdnn::cpu {
namespace {

// Calls f(column, width, z) for each span of a row, with z the activation's input.
template <typename A, typename F>
JAXDNN_INLINE void Normalise(const LayerNormProblem<A>& p, int64_t row, int64_t count, F&& f) {
  const A mean = p.mean[row], rstd = p.rstd[row];
  const int64_t at = row * count, own = row / p.rows * count;
  ForEachSpan(count, [&](int64_t c, auto width) JAXDNN_LAMBDA {
    A z[kSpan] = {};
    for (int i = 0; i < width; ++i) z[i] = (p.x[at + c + i] - mean) * rstd;
    if (p.scale) {
      for (int i = 0; i < width; ++i) z[i] *= p.scale[own + c + i];
    }
    for (const A* term : {Within<A>(p.bias, own + c), Within<A>(p.residual, at + c)}) {
      if (!term) continue;
      for (int i = 0; i < width; ++i) z[i] += term[i];
    }
    f(at + c, width, z);
  });
}

// Writes a row of dz and dx, and adds the row's terms to the sums for the bias and the scale.
template <typename A>
void Differentiate(const LayerNormProblem<A>& p, int64_t row, int64_t width, A* sums) {
  if (p.dz) {
    Normalise(p, row, width, [&](int64_t at, auto count, const A(&z)[kSpan]) JAXDNN_LAMBDA {
      A dz[kSpan] = {};
      std::copy_n(p.dy + at, +count, dz);
      p.activation.Backward(z, dz);
      std::copy_n(dz, +count, p.dz + at);
    });
  }
  const A *x = p.x + row * width, *dz = (p.dz ? p.dz : p.dy) + row * width;
  const A mean = p.mean[row], rstd = p.rstd[row], *scale = Within<A>(p.scale, row / p.rows * width);
  A* dx = p.dx + row * width;
  for (int64_t i = 0; i < width; ++i) sums[i] += dz[i];
  for (int64_t i = 0; i < width; ++i) sums[width + i] += dz[i] * ((x[i] - mean) * rstd);
  if (scale) {
    for (int64_t i = 0; i < width; ++i) dx[i] = dz[i] * scale[i];
    dz = dx;
  }
  const A offset = p.rms ? 0 : Sum<A>(width, [=](int64_t i) { return dz[i]; }) / width;
  const A slope =
      Sum<A>(width, [=](int64_t i) { return dz[i] * (x[i] - mean); }) / width * rstd * rstd;
  for (int64_t i = 0; i < width; ++i) dx[i] = (dz[i] - offset - (x[i] - mean) * slope) * rstd;
}

}  // namespace

void LayerNorm(const Call& call) {
  const Buffer& input = call.Get("x", 2);
  const int64_t width = input.shape[1];
  const double eps = call.Real("eps");
  Require(call.Has("y") && width > 0, "the buffer y is missing, or the rows are empty");
  DispatchWide(input.type, [&](auto zero) {
    using A = decltype(zero);
    const LayerNormProblem<A> p(call);
    ForEachRow(call, input, [&](int64_t row, int64_t at) {
      // Measuring from an element makes a constant's mean exact.
      const A *x = p.x + at, first = x[0];
      const A mean = p.mean[row] =
          p.rms ? 0 : first + Sum<A>(width, [=](int64_t i) { return x[i] - first; }) / width;
      const A var = Sum<A>(width, [=](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) / width;
      p.rstd[row] = InverseRoot(A(var + eps));
      Normalise(p, row, width, [&](int64_t to, auto count, A(&z)[kSpan]) JAXDNN_LAMBDA {
        p.activation.Apply(z);
        for (int i = 0; i < count; ++i) p.y[to + i] = z[i];
      });
    });
  });
}

void LayerNormGrad(const Call& call) {
  const Buffer& input = call.Get("x", 2);
  const int64_t width = input.shape[1];
  RequireLayerNormGradients(call);
  DispatchWide(input.type, [&](auto zero) {
    using A = decltype(zero);
    const LayerNormProblem<A> p(call);
    const std::vector<double> totals =
        SumRows<A>(call, call.instances, p.rows, 2 * width, 8 * width, 64,
                   [&](int64_t instance, int64_t begin, int64_t end, A* sums) {
                     for (int64_t row = begin; row < end; ++row)
                       Differentiate(p, instance * p.rows + row, width, sums);
                   });
    for (int64_t at = 0; p.dscale && at < call.instances * width; at += width) {
      std::copy_n(&totals[2 * at], width, p.dbias + at),
          std::copy_n(&totals[2 * at + width], width, p.dscale + at);
    }
  });
}

}  // namespace jaxdnn::cpu
