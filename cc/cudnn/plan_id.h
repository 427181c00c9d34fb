#pragma once

#include <cstdint>

namespace jaxdnn::cudnn {

// Names a plan by its place in cuDNN's heuristics, which repeat for one card and version.
struct PlanId {
  int variant, heuristic, rank;
  int64_t engine;

  bool operator==(const PlanId& other) const {
    return variant == other.variant && heuristic == other.heuristic && rank == other.rank &&
           engine == other.engine;
  }
};

}  // namespace jaxdnn::cudnn
