#pragma once

#include "cudnn/planner.h"

namespace jaxdnn::cudnn {

extern const GraphOp kConv, kConvDx, kConvDw;
extern const GraphOp kBatchNorm, kBatchNormGrad;

// The ops that only cuDNN's legacy API has. They need a handle, but no plan.
inline void MakeHandle(const Call& call) { Handle{call.stream}; }
void Softmax(const Call& call);
void SoftmaxGrad(const Call& call);

}  // namespace jaxdnn::cudnn
