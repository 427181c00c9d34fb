#include "cudnn/planner.h"

#include <list>
#include <map>
#include <unordered_map>

#include "cuda/runtime.h"
#include "cudnn/tuner.h"
#include "cudnn/tuning_cache.h"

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
  static std::mutex mutex;
  static auto& caches = *new std::map<int, PlanCache>;
  std::lock_guard lock(mutex);
  return caches[cuda::CurrentDevice().ordinal];
}

// Everything that a plan depends on but the device.
std::string Describe(const GraphOp& op, const Call& call) {
  std::string text = op.name;
  for (const Buffer& buffer : call.buffers) {
    text.append(" ").append(buffer.name).append("=").append(NameOf(buffer.type));
    text += ToString(buffer.shape) + "@" + std::to_string(AlignmentOf(call, buffer));
  }
  for (const Attribute& attribute : call.attributes) {
    if (attribute.name == "build" || attribute.name == "group_axes" || attribute.name == "digest")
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

Outcome Choose(const GraphOp& op, const Call& call, const std::string& problem) {
  const std::vector<Variant> variants = op.variants(call);
  const Handle handle(call.stream);
  if (call.Integer("autotune") && !call.Integer("deterministic")) {
    const std::string key =
        cuda::CurrentDevice().name + " cudnn=" + std::to_string(Version()) + " " + problem;
    if (const auto id = LoadTuning(key); id && static_cast<size_t>(id->variant) < variants.size()) {
      auto plan = PlanSearch(handle, call, variants[id->variant], id->variant).Find(*id);
      if (plan) return {plan, ""};
    }
    if (auto plan = call.allocate ? Tune(handle, call, variants, problem) : std::nullopt) {
      SaveTuning(key, plan->id);
      return {plan, ""};
    }
  }
  return FirstPlan(handle, call, variants);
}

PlanCache::Entry Lookup(const GraphOp& op, const Call& call) {
  PlanCache& cache = CacheOfCurrentDevice();
  const std::string problem = Describe(op, call);
  if (auto entry = cache.Find(problem)) return entry;
  // A plan that was dropped since Prepare is rebuilt here, perhaps under capture.
  const cuda::RelaxedCapture relaxed;
  return cache.Insert(problem, Choose(op, call, problem));
}

}  // namespace

void Probe(const GraphOp& op, const Call& call) {
  // The last variant asks the least of cuDNN, and has a plan if any has.
  const Outcome outcome = FirstPlan(Handle(nullptr), call, {op.variants(call).back()});
  Require(outcome.plan.has_value(), outcome.reason);
}

void Prepare(const GraphOp& op, const Call& call) { Lookup(op, call); }

void Execute(const GraphOp& op, const Call& call) {
  const PlanCache::Entry outcome = Lookup(op, call);
  if (!outcome->plan) {
    Require(op.fallback && call.Integer("may_fall_back"), outcome->reason);
    return op.fallback(call);
  }
  Require(outcome->plan->workspace_bytes <= call.workspace_bytes, "the workspace is too small");
  if (op.before) op.before(call);
  outcome->plan->Run(Handle(call.stream), call);
}

}  // namespace jaxdnn::cudnn
