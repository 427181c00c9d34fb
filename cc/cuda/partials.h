#pragma once

#include "common/call.h"

namespace jaxdnn::cuda {

// The workspace holds `count` partial sums for one group of `result`. Adds them in a fixed order.
void AddPartials(const Call& call, int count, const Buffer& result, int64_t group);

}  // namespace jaxdnn::cuda
