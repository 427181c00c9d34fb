#pragma once

#include "cudnn/planner.h"

namespace jaxdnn::cudnn {

extern const GraphOp kConv, kConvDx, kConvDw;
extern const GraphOp kBatchNorm, kBatchNormGrad;

// The ops on cuDNN's legacy API. They need a handle, but no plan.
inline void MakeHandle(const Call& call) { Handle{call.stream}; }
void Activate(const Call& call);
void ActivateGrad(const Call& call);
void FrozenBatchNorm(const Call& call);
void Lrn(const Call& call);
void LrnGrad(const Call& call);
void Pool(const Call& call);
void PoolGrad(const Call& call);
void Softmax(const Call& call);
void SoftmaxGrad(const Call& call);

}  // namespace jaxdnn::cudnn
