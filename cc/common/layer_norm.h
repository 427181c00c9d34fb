// The signature of layer norm over the rows of (rows, width).

#pragma once

#include "common/activation.h"

namespace jaxdnn {

template <typename T>
struct LayerNormProblem {
  using A = Wide<T>;

  Activation activation;
  bool rms;      // Whether the mean is taken to be 0.
  int64_t rows;  // In an instance.
  const T *x, *residual, *dy;
  const A *scale, *bias;
  A *mean, *rstd, *dscale, *dbias;
  T *y, *dx, *dz;  // dz is the gradient before the activation.

  explicit LayerNormProblem(const Call& call) : activation(call), rms(call.Flag("rms")) {
    const Buffer& input = call.Get("x");
    rows = input.shape[0];
    auto full = [&](const char* name) { return call.Optional<T>(name, input.type, input.shape); };
    auto wide = [&](const char* name) {
      return call.Optional<A>(name, Widen(input.type), {input.shape[1]});
    };
    x = full("x"), residual = full("residual"), dy = full("dy");
    y = full("y"), dx = full("dx"), dz = full("dz");
    scale = wide("scale"), bias = wide("bias"), dscale = wide("dscale"), dbias = wide("dbias");
    mean = call.Data<A>("mean", Widen(input.type), {rows});
    rstd = call.Data<A>("rstd", Widen(input.type), {rows});
  }
};

inline void RequireLayerNormGradients(const Call& call) {
  Require(call.Has("dy") && call.Has("dx") && call.Has("dscale") == call.Has("dbias") &&
              call.Has("dz") == (Activation(call).kind != Activation::kNone),
          "it takes dy, and returns dx, dz if there is an activation, and both sums or neither");
}

}  // namespace jaxdnn
