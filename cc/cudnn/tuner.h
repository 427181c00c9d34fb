// Picks the fastest plan by timing a bounded number of them.

#pragma once

#include "cudnn/plan.h"

namespace jaxdnn::cudnn {

// Returns nothing if no plan runs, or if there is no memory to time them in.
std::optional<Plan> Tune(const Handle& handle, const Call& call,
                         const std::vector<Variant>& variants, const std::string& problem);

}  // namespace jaxdnn::cudnn
