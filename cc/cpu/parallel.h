// Spreads work over XLA's thread pool.

#pragma once

#include "common/call.h"

namespace jaxdnn::cpu {

// Calls f(begin, end) on ranges that cover [0, count). An item touches about `cost` elements.
// The ranges depend on the number of threads, so no result may depend on them.
void ParallelFor(const Call& call, int64_t count, int64_t cost,
                 const std::function<void(int64_t, int64_t)>& f);

}  // namespace jaxdnn::cpu
