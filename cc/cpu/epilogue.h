#pragma once

#include "common/activation.h"
#include "cpu/simd.h"

namespace jaxdnn::cpu {

// y = activation(x + bias + residual), over `count` neighbouring channels. y may be x.
template <typename A>
void Finish(const Activation& activation, const A* x, const A* bias, const A* residual, A* y,
            int64_t count) {
  if (x == y && !bias && !residual && activation.kind == Activation::kNone) return;
  ForEachSpan(count, [&](int64_t at, auto width) {
    A z[kSpan] = {};
    for (int i = 0; i < width; ++i) z[i] = x[at + i];
    if (bias) {
      for (int i = 0; i < width; ++i) z[i] += bias[at + i];
    }
    if (residual) {
      for (int i = 0; i < width; ++i) z[i] += residual[at + i];
    }
    activation.Apply(z);
    for (int i = 0; i < width; ++i) y[at + i] = z[i];
  });
}

// An offset into an optional array.
template <typename A>
const A* Within(const void* array, int64_t offset) {
  return array ? static_cast<const A*>(array) + offset : nullptr;
}

}  // namespace jaxdnn::cpu
