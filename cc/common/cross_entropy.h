// The signature of the softmax cross-entropy of the rows of (rows, classes).

#pragma once

#include "common/call.h"
#include "common/numeric.h"

namespace jaxdnn {

// This label gives 0. Any other that is no class gives NaN.
constexpr int kIgnored = -1;

template <typename T>
struct CrossEntropyProblem {
  const T* x;
  const int32_t* labels;
  Wide<T>*loss, *top, *total;  // In the backward pass, `loss` is its gradient.
  Wide<T> smoothing;

  CrossEntropyProblem(const Call& call, std::string_view loss_name)
      : smoothing(call.Real("smoothing")) {
    const Buffer& logits = call.Get("x");
    const Shape rows = {logits.shape[0]};
    x = static_cast<const T*>(logits.data);
    labels = call.Data<int32_t>("labels", DType::kI32, rows);
    loss = call.Data<Wide<T>>(loss_name, Widen(logits.type), rows);
    top = call.Data<Wide<T>>("top", Widen(logits.type), rows);
    total = call.Data<Wide<T>>("total", Widen(logits.type), rows);
  }
};

}  // namespace jaxdnn
