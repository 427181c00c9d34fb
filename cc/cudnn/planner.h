// The stages of a target that runs a cuDNN graph. Plans are cached by problem.

#pragma once

#include "cudnn/tuner.h"
#include "cudnn/tuning_cache.h"

namespace jaxdnn::cudnn {

// At lowering: the workspace of each of cuDNN's first `count` suggestions. It throws, with cuDNN's
// reason, if the call has no plan.
Shape Probe(const GraphOp& op, const Call& call, size_t count);
// At lowering: what Fastest finds, or has found before.
std::optional<Tuning> Try(const GraphOp& op, Call call, const Stakes& stakes);
// Before every run of a program, and never while a CUDA graph is captured.
void Prepare(const GraphOp& op, const Call& call);
// Likewise, for a process with several GPUs. The first of identical cards chooses the plan, and the
// others wait for it, so all of them end this stage together. It also loads the plan's kernels.
void PrepareReplica(const GraphOp& op, const Call& call);
void Execute(const GraphOp& op, const Call& call);

}  // namespace jaxdnn::cudnn
