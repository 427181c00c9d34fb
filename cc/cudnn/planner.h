// The three stages of a target that runs a cuDNN graph. Plans are cached by problem.

#pragma once

#include "cudnn/plan.h"

namespace jaxdnn::cudnn {

struct GraphOp {
  const char* name;
  // Checks the call, and lists its variants with the likely best first.
  std::vector<Variant> (*variants)(const Call&);
  Stage before = nullptr;
  Stage fallback = nullptr;  // Serves a call that has no plan after all, as a shard may.
};

// At lowering: throws, with cuDNN's reason, if the call has no plan.
void Probe(const GraphOp& op, const Call& call);
// Before every run of a program, and never while a CUDA graph is captured.
void Prepare(const GraphOp& op, const Call& call);
void Execute(const GraphOp& op, const Call& call);

}  // namespace jaxdnn::cudnn
