// The ways in which cuDNN can run a call.

#pragma once

#include <optional>

#include "cudnn/graph.h"
#include "cudnn/plan_id.h"

namespace jaxdnn::cudnn {

// One way to state a problem: a graph, and perhaps a kernel of ours for what the graph leaves out.
struct Variant {
  std::function<void(Graph&)> build;
  Shape faulty_engines = {};
  Stage finish = nullptr;
  bool must_compile = false;  // Whether to pass over the precompiled engines.
};

struct GraphOp {
  const char* name;
  const char* result;  // The buffer by which engines are checked against each other.
  // Checks the call, and lists its variants with the likely best first.
  std::vector<Variant> (*variants)(const Call&);
  Stage before = nullptr;
  Stage fallback = nullptr;  // Serves a call that has no plan after all, as a shard may.
};

struct Plan {
  PlanId id;
  Descriptor execution;
  int64_t workspace_bytes;
  std::vector<Graph::Binding> bindings;
  Stage finish;

  void Run(const Handle& handle, const Call& call) const;
};

// Yields the plans that honour the call's workspace, precision and determinism, in the order of
// cuDNN's heuristics.
class PlanSearch {
 public:
  PlanSearch(const Handle& handle, const Call& call, const Variant& variant, int index);

  std::optional<Plan> Next();
  std::optional<Plan> Find(const PlanId& id);

  // Why the latest candidate was passed over.
  const std::string& reason() const { return reason_; }

 private:
  struct Candidate {
    PlanId id;
    Descriptor config;
    bool compiles;  // At run time, which takes about a second.
  };

  void Consult(cudnnBackendHeurMode_t heuristic);
  std::optional<Plan> Build(const Candidate& candidate);

  const Handle& handle_;
  const Call& call_;
  const Variant variant_;
  int index_;
  Graph graph_;
  std::optional<Descriptor> operations_;
  std::vector<Candidate> candidates_;
  size_t next_ = 0;
  int yielded_ = 0;
  bool consulted_fallback_ = false;
  std::string reason_ = "no engine takes this problem";
};

}  // namespace jaxdnn::cudnn
