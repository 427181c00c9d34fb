#pragma once

#include "common/call.h"

namespace jaxdnn::cpu {

void Map(const Call& call);
void Reduce(const Call& call);
void Transpose(const Call& call);
void Optimize(const Call& call);

void Norm(const Call& call);
void NormGrad(const Call& call);
void MaxPool(const Call& call);
void MaxPoolGrad(const Call& call);

}  // namespace jaxdnn::cpu
