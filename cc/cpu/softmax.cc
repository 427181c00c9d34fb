// Softmax, log-softmax and the cross-entropy, over the rows of (rows, width).

#include "common/cross_entropy.h"
#include "cpu/row.h"
#include "cpu/targets.h"

namespace jaxdnn::cpu {
namespace {

template <typename A>
const A* Hide(const A* from, const uint8_t* where, A filler, A* to, int64_t width) {
  for (int64_t i = 0; i < width; ++i) {
    const A value = from[i];
    to[i] = where[i] ? value : filler;
  }
  return to;
}

}  // namespace

void Softmax(const Call& call) {
  const Buffer& result = call.Get("y", 2);
  const uint8_t* where = call.Optional<uint8_t>("where", DType::kBool, result.shape);
  const int64_t width = result.shape[1], logarithm = call.Integer("log");
  DispatchWide(result.type, [&](auto zero) {
    using A = decltype(zero);
    const A* input = call.Data<A>("x", result.type, result.shape);
    ForEachRow(call, result, [&](int64_t, int64_t at) {
      A* y = static_cast<A*>(result.data) + at;
      const A* x = where ? Hide<A>(input + at, where + at, -INFINITY, y, width) : input + at;
      const A top = Largest(x, width);
      if (logarithm) {
        const A shift =
            std::log(Sum<A>(width, [=](int64_t i) JAXDNN_LAMBDA { return Exp(x[i] - top); }));
        for (int64_t i = 0; i < width; ++i) y[i] = x[i] - top - shift;
      } else {
        const A share =
            1 / Sum<A>(width, [=](int64_t i) JAXDNN_LAMBDA { return y[i] = Exp(x[i] - top); });
        for (int64_t i = 0; i < width; ++i) y[i] *= share;
      }
      if (where) Hide<A>(y, where + at, logarithm ? -INFINITY : 0, y, width);
    });
  });
}

void SoftmaxGrad(const Call& call) {
  const Buffer& result = call.Get("dx", 2);
  const uint8_t* where = call.Optional<uint8_t>("where", DType::kBool, result.shape);
  const int64_t width = result.shape[1], logarithm = call.Integer("log");
  DispatchWide(result.type, [&](auto zero) {
    using A = decltype(zero);
    const A *ys = call.Data<A>("y", result.type, result.shape),
            *dys = call.Data<A>("dy", result.type, result.shape);
    ForEachRow(call, result, [&](int64_t, int64_t at) {
      A* dx = static_cast<A*>(result.data) + at;
      const A *y = ys + at, *dy = where ? Hide<A>(dys + at, where + at, 0, dx, width) : dys + at;
      if (logarithm) {
        const A sum = Sum<A>(width, [=](int64_t i) { return dy[i]; });
        for (int64_t i = 0; i < width; ++i) dx[i] = dy[i] - Exp(y[i]) * sum;
      } else {
        const A sum = Sum<A>(width, [=](int64_t i) { return dy[i] * y[i]; });
        for (int64_t i = 0; i < width; ++i) dx[i] = y[i] * (dy[i] - sum);
      }
    });
  });
}

void CrossEntropy(const Call& call) {
  const Buffer& logits = call.Get("x", 2);
  const int64_t width = logits.shape[1];
  DispatchWide(logits.type, [&](auto zero) {
    using A = decltype(zero);
    const CrossEntropyProblem<A> p(call, "y");
    ForEachRow(call, logits, [&](int64_t row, int64_t at) {
      const A *x = p.x + at, top = p.top[row] = Largest(x, width);
      const int label = p.labels[row];
      p.total[row] = Sum<A>(width, [=](int64_t i) JAXDNN_LAMBDA { return Exp(x[i] - top); });
      A target = label >= 0 && label < width ? x[label] - top : NAN;
      if (p.smoothing != 0) {
        target = (1 - p.smoothing) * target +
                 p.smoothing * Sum<A>(width, [=](int64_t i) { return x[i] - top; }) / width;
      }
      p.loss[row] = label == kIgnored ? 0 : std::log(p.total[row]) - target;
    });
  });
}

void CrossEntropyGrad(const Call& call) {
  const Buffer& logits = call.Get("x", 2);
  const int64_t width = logits.shape[1];
  DispatchWide(logits.type, [&](auto zero) {
    using A = decltype(zero);
    const CrossEntropyProblem<A> p(call, "dy");
    A* result = call.Data<A>("dx", logits.type, logits.shape);
    ForEachRow(call, logits, [&](int64_t row, int64_t at) {
      const int label = p.labels[row];
      const A *x = p.x + at, top = p.top[row], share = 1 / p.total[row],
              spread = p.smoothing / width, dy = p.loss[row];
      A* dx = result + at;
      if (label < 0 || label >= width)
        return void(std::fill_n(dx, width, label == kIgnored ? 0 : NAN));
      for (int64_t i = 0; i < width; ++i) dx[i] = (Exp(x[i] - top) * share - spread) * dy;
      dx[label] = (Exp(x[label] - top) * share - (1 - p.smoothing + spread)) * dy;
    });
  });
}

}  // namespace jaxdnn::cpu
