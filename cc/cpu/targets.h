#pragma once

#include "common/call.h"

namespace jaxdnn::cpu {

void Norm(const Call& call);
void NormGrad(const Call& call);
void MaxPool(const Call& call);
void MaxPoolGrad(const Call& call);

}  // namespace jaxdnn::cpu
