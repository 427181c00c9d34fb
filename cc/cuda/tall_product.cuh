// y = activation([x, extra, extra] @ w.T * gain + bias + residual), for a tall x of 16-bit floats.
//
// This is a 1x1 convolution. `mask` gets a bit for each element that lies strictly between the
// kinks of a ReLU, clipped or not.

#pragma once

#include "common/activation.h"

namespace jaxdnn::cuda {

template <typename T>
struct TallProblem {
  const T *x, *extra, *w, *residual;
  const float *gain, *bias;
  T* y;
  uint8_t* mask;
  int64_t rows;
  int columns;
  int x_vectors, extra_vectors, vectors;  // In a row of x, of extra and of w.
  Activation activation;

  // No value reaches NaN.
  __device__ float Ceiling() const {
    return activation.kind == Activation::kClippedRelu ? activation.narrow_parameter : NAN;
  }
};

template <typename T>
void TallProductOnHopper(const Call& call, const TallProblem<T>& p);

}  // namespace jaxdnn::cuda
