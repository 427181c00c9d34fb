// Picks the fastest plan by timing a bounded number of them, and checks it against another engine.

#pragma once

#include <limits>

#include "cudnn/plan.h"

namespace jaxdnn::cudnn {

struct TimedPlan {
  Plan plan;
  float microseconds;
};

// No two of cuDNN's engines give the same result, so none can be trusted.
struct Disagreement : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What a search stands to gain, in microseconds.
struct Stakes {
  // A plan this fast ends the search.
  float enough = 0;
  // The time of another form of the problem. A search that is far behind it gives up soon.
  float rival = std::numeric_limits<float>::infinity();
};

// Both return nothing if no plan runs, or if there is no memory to time them in.
// The first is for comparing forms. Its plan has not been checked, so it must not be run.
std::optional<TimedPlan> Fastest(const Handle& handle, const GraphOp& op, const Call& call,
                                 const Stakes& stakes);
std::optional<TimedPlan> Tune(const Handle& handle, const GraphOp& op, const Call& call,
                              const std::string& problem);

// Runs a plan once on noise, if there is memory for that, which makes cuDNN load its kernels.
void Rehearse(const Handle& handle, const GraphOp& op, const Call& call, const Plan& plan);

}  // namespace jaxdnn::cudnn
