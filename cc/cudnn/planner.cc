#include "cudnn/planner.h"

#include <list>
#include <map>
#include <unordered_map>

#include "common/once_per_key.h"
#include "cuda/runtime/timing.h"

namespace jaxdnn::cudnn {
namespace {

constexpr size_t kMostPlans = 1024;  // For each device. A plan holds about 40 kB on the host.

// "No plan" is remembered too, with the reason.
struct Outcome {
  std::optional<Plan> plan;
  std::string reason;
};

// Drops the least recently used.
class PlanCache {
 public:
  using Entry = std::shared_ptr<const Outcome>;

  Entry Find(const std::string& key) {
    std::lock_guard lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  Entry Insert(const std::string& key, Outcome outcome) {
    std::lock_guard lock(mutex_);
    if (index_.count(key)) return index_[key]->second;
    entries_.emplace_front(key, std::make_shared<Outcome>(std::move(outcome)));
    index_[key] = entries_.begin();
    if (entries_.size() > kMostPlans) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return entries_.front().second;
  }

 private:
  std::mutex mutex_;
  std::list<std::pair<std::string, Entry>> entries_;
  std::unordered_map<std::string, decltype(entries_)::iterator> index_;
};

PlanCache& CacheOfCurrentDevice() {
  return cuda::PerDevice([] { return PlanCache(); });
}

// Everything that a plan depends on but the device.
std::string Describe(const GraphOp& op, const Call& call) {
  std::string text = op.name;
  for (const Buffer& buffer : call.buffers) {
    text.append(" ").append(buffer.name).append("=").append(NameOf(buffer.type));
    text += ToString(buffer.shape) + "@" + std::to_string(AlignmentOf(call, buffer));
  }
  for (const Attribute& attribute : call.attributes) {
    if (attribute.name == "build" || attribute.name == "instance_axes" ||
        attribute.name == "digest")
      continue;
    char real[32] = "";
    if (attribute.integers.empty()) std::snprintf(real, sizeof(real), "%a", attribute.real);
    text.append(" ").append(attribute.name).append("=");
    text += *real ? real : ToString(attribute.integers);
  }
  return text;
}

Outcome FirstPlan(const Handle& handle, const Call& call, const std::vector<Variant>& variants) {
  Outcome outcome;
  for (size_t i = 0; i < variants.size() && !outcome.plan; ++i) {
    PlanSearch search(handle, call, variants[i], i);
    outcome.plan = search.Next();
    outcome.reason = "cuDNN has no plan: " + search.reason();
  }
  return outcome;
}

std::string KeyOf(const std::string& problem) {
  return cuda::CurrentDevice().name + " cudnn=" + std::to_string(Version()) + " " + problem;
}

Tuning RecordOf(const TimedPlan& timed) {
  return {timed.plan.id, timed.microseconds, timed.plan.workspace_bytes};
}

std::optional<Plan> Rebuild(const Handle& handle, const Call& call,
                            const std::vector<Variant>& variants, const PlanId& id) {
  if (static_cast<size_t>(id.variant) >= variants.size()) return std::nullopt;
  return PlanSearch(handle, call, variants[id.variant], id.variant).Find(id);
}

Outcome Choose(const GraphOp& op, const Call& call, const std::string& problem, bool may_time) {
  const std::vector<Variant> variants = op.variants(call);
  const Handle handle(call.stream);
  if (call.Integer("autotune") && !call.Integer("deterministic")) {
    const std::string key = KeyOf(problem);
    if (const auto stored = LoadTuning(key)) {
      if (auto plan = Rebuild(handle, call, variants, stored->id)) return {plan, ""};
    }
    try {
      if (const auto timed = may_time ? Tune(handle, op, call, problem) : std::nullopt) {
        SaveTuning(key, RecordOf(*timed));
        return {timed->plan, ""};
      }
    } catch (const Disagreement& error) {
      return {std::nullopt, error.what()};
    }
  }
  return FirstPlan(handle, call, variants);
}

// Without the plan itself, which belongs to one device.
struct SharedOutcome {
  std::optional<PlanId> id;
  std::string reason;
};

Outcome ChooseForIdenticalCards(const GraphOp& op, const Call& call, const std::string& problem) {
  static auto& choices = *new OncePerKey<SharedOutcome>;
  std::optional<Outcome> own;
  const SharedOutcome shared = choices.Get(KeyOf(problem), [&] {
    own = Choose(op, call, problem, true);
    return SharedOutcome{own->plan ? std::optional(own->plan->id) : std::nullopt, own->reason};
  });
  if (own) return *own;
  if (!shared.id) return {std::nullopt, shared.reason};
  const std::optional<Plan> plan =
      Rebuild(Handle(call.stream), call, op.variants(call), *shared.id);
  return plan ? Outcome{plan, ""} : Choose(op, call, problem, false);
}

PlanCache::Entry Lookup(const GraphOp& op, const Call& call, bool may_time) {
  PlanCache& cache = CacheOfCurrentDevice();
  const std::string problem = Describe(op, call);
  if (auto entry = cache.Find(problem)) return entry;
  // A plan that was dropped since Prepare is rebuilt here, perhaps under capture.
  const cuda::RelaxedCapture relaxed;
  return cache.Insert(problem, Choose(op, call, problem, may_time));
}

}  // namespace

Shape Probe(const GraphOp& op, const Call& call, size_t count) {
  // The last variant asks the least of cuDNN, and has a plan if any has.
  const Handle handle(nullptr);
  PlanSearch search(handle, call, op.variants(call).back(), 0);
  Shape workspaces;
  while (workspaces.size() < count) {
    const std::optional<Plan> plan = search.Next();
    if (!plan) break;
    workspaces.push_back(plan->workspace_bytes);
  }
  Require(!workspaces.empty(), "cuDNN has no plan: ", search.reason());
  return workspaces;
}

std::optional<Tuning> Try(const GraphOp& op, Call call, const Stakes& stakes) {
  // Trials are kept apart: they are cut short, and other compilations may be using the GPU.
  const std::string problem = Describe(op, call), key = KeyOf(problem) + " trial";
  if (auto stored = LoadTuning(key); stored && stored->timed()) return stored;
  call.stream = cuda::TimingStream();
  const std::optional<TimedPlan> timed = Fastest(Handle(call.stream), op, call, stakes);
  if (!timed) return std::nullopt;
  SaveTuning(key, RecordOf(*timed));
  return RecordOf(*timed);
}

void Prepare(const GraphOp& op, const Call& call) { Lookup(op, call, true); }

void PrepareReplica(const GraphOp& op, const Call& call) {
  PlanCache& cache = CacheOfCurrentDevice();
  const std::string problem = Describe(op, call);
  if (cache.Find(problem)) return;
  const cuda::RelaxedCapture relaxed;
  const auto outcome = cache.Insert(problem, ChooseForIdenticalCards(op, call, problem));
  if (outcome->plan) {
    Rehearse(Handle(call.stream), op, call, *outcome->plan);
  } else if (op.fallback) {
    cuda::LoadKernelsOf(op.fallback, call);
  }
}

void Execute(const GraphOp& op, const Call& call) {
  const PlanCache::Entry outcome = Lookup(op, call, false);
  if (!outcome->plan) {
    Require(op.fallback && call.Integer("may_fall_back"), outcome->reason);
    return op.fallback(call);
  }
  Require(outcome->plan->workspace_bytes <= call.workspace_bytes, "the workspace is too small");
  if (op.before) op.before(call);
  outcome->plan->Run(Handle(call.stream), call);
}

}  // namespace jaxdnn::cudnn
