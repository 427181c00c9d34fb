#include "cudnn/tuner.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <set>

#include "cuda/runtime/timing.h"

namespace jaxdnn::cudnn {
namespace {

constexpr int kCandidatesPerVariant = 32;
constexpr std::chrono::milliseconds kPatience{2500};  // For each variant, after its first plan.
constexpr int kGoodSuggestions = 8;
// A losing search gives up once its plans' times add up to this many of its rival's.
constexpr int kRivalsToSpend = 30;
// One witness could be the faulty engine itself.
constexpr size_t kMostWitnesses = 2;

// A call on noise, in memory of its own. The real buffers do not exist yet, or hold other data.
class Rehearsal {
 public:
  Rehearsal(const Handle& handle, const GraphOp& op, const Call& call)
      : handle_(handle), op_(op), call_(call), memory_(call) {
    call_.instances = 1;
    call_.workspace = nullptr;
    call_.workspace_bytes = 0;
    witness_ = call_.Get(op.result);
    int64_t bytes = kAlignment + Padded(witness_);
    for (const Buffer& buffer : call_.buffers) bytes += Padded(buffer);
    start_ = static_cast<char*>(memory_.Allocate(bytes));
    if (!start_) return;
    witness_.data = start_ + kAlignment;
    char* next = start_ + kAlignment + Padded(witness_);
    int seed = 0;
    for (Buffer& buffer : call_.buffers) {
      buffer.data = next;
      next += Padded(buffer);
      cuda::FillWithNoise(call_, buffer, ++seed);
    }
  }

  bool has_memory() const { return start_ != nullptr; }

  bool MakeRoomFor(const Plan& plan) {
    if (plan.workspace_bytes <= call_.workspace_bytes) return true;
    void* larger = memory_.Allocate(plan.workspace_bytes);
    if (!larger) return false;
    memory_.Free(call_.workspace);
    call_.workspace = larger;
    call_.workspace_bytes = plan.workspace_bytes;
    return true;
  }

  float Microseconds(const Plan& plan, float rival) const {
    return cuda::Microseconds(call_, rival, [&] { plan.Run(handle_, call_); });
  }

  // An element that the plan does not write is left as NaN.
  void RunAfresh(const Plan& plan) const {
    cuda::Fill(call_, call_.Get(op_.result), 0xff);
    if (op_.before) op_.before(call_);
    plan.Run(handle_, call_);
  }

  bool Agree(const Plan& plan, const Plan& witness) const {
    const Buffer& result = call_.Get(op_.result);
    RunAfresh(witness);
    cuda::CopyUnlessAliased(call_, result, witness_);
    RunAfresh(plan);
    return cuda::AgreeUpToRounding(call_, result, witness_, start_);
  }

 private:
  static constexpr int64_t kAlignment = 256;

  static int64_t Padded(const Buffer& buffer) {
    return CeilDiv(buffer.bytes(), kAlignment) * kAlignment;
  }

  const Handle& handle_;
  const GraphOp& op_;
  Call call_;
  cuda::Scratch memory_;
  char* start_;  // Of one allocation: room for a comparison, the witness's result, and the buffers.
  Buffer witness_;
};

std::ostream& operator<<(std::ostream& log, const PlanId& id) {
  return log << id.variant << "/" << id.rank << "/e" << id.engine;
}

// The plans that ran, with the fastest first.
std::vector<TimedPlan> Race(const Handle& handle, const GraphOp& op, const Call& call,
                            Rehearsal& rehearsal, const Stakes& stakes, std::ostream& log) {
  using Clock = std::chrono::steady_clock;
  const std::vector<Variant> variants = op.variants(call);
  std::vector<TimedPlan> ranking;
  float least = std::numeric_limits<float>::infinity();
  float spent = 0;
  auto goes_on = [&] {
    return least > stakes.enough && (least < stakes.rival || spent < kRivalsToSpend * stakes.rival);
  };
  for (size_t index = 0; index < variants.size() && goes_on(); ++index) {
    const auto start = Clock::now();
    PlanSearch search(handle, call, variants[index], index);
    for (int timed = 0; timed < kCandidatesPerVariant && goes_on();) {
      // The first suggestions get longer, or a GPU that is shared would leave time for few.
      if (timed && Clock::now() - start > kPatience * (timed < kGoodSuggestions ? 4 : 1)) break;
      const std::optional<Plan> plan = search.Next();
      if (!plan) break;
      if (!rehearsal.MakeRoomFor(*plan)) {
        // Without cuDNN's first suggestion, the winner could be far slower than no tuning at all.
        if (ranking.empty()) return {};
        continue;
      }
      log << " " << plan->id << "=";
      try {
        const float time = rehearsal.Microseconds(*plan, least);
        ranking.push_back({*plan, time});
        least = Min(least, time);
        spent += time;
        log << static_cast<int>(time);
        ++timed;
      } catch (const std::runtime_error& error) {
        log << "(" << error.what() << ")";
      }
    }
  }
  std::stable_sort(ranking.begin(), ranking.end(), [](const TimedPlan& a, const TimedPlan& b) {
    return a.microseconds < b.microseconds;
  });
  return ranking;
}

// Whether another engine gives the same result. A plan passes too if no other engine ran.
bool IsConfirmed(const Plan& plan, const std::vector<TimedPlan>& ranking,
                 const Rehearsal& rehearsal, std::ostream& log) {
  std::set<std::pair<int, int64_t>> asked = {{plan.id.variant, plan.id.engine}};
  size_t witnesses = 0;
  for (const TimedPlan& other : ranking) {
    const PlanId& id = other.plan.id;
    if (!asked.emplace(id.variant, id.engine).second) continue;
    const bool agree = rehearsal.Agree(plan, other.plan);
    log << "; " << plan.id << (agree ? " agrees with " : " differs from ") << id;
    if (agree) return true;
    if (++witnesses == kMostWitnesses) break;
  }
  return witnesses == 0;
}

}  // namespace

std::optional<TimedPlan> Fastest(const Handle& handle, const GraphOp& op, const Call& call,
                                 const Stakes& stakes) {
  Rehearsal rehearsal(handle, op, call);
  if (!rehearsal.has_memory()) return std::nullopt;
  std::ostringstream unread;
  const std::vector<TimedPlan> ranking = Race(handle, op, call, rehearsal, stakes, unread);
  if (ranking.empty()) return std::nullopt;
  return ranking[0];
}

std::optional<TimedPlan> Tune(const Handle& handle, const GraphOp& op, const Call& call,
                              const std::string& problem) {
  static const bool logs = std::getenv("JAXDNN_LOG_TUNING");
  Rehearsal rehearsal(handle, op, call);
  if (!rehearsal.has_memory()) return std::nullopt;
  std::ostringstream log;
  const std::vector<TimedPlan> ranking = Race(handle, op, call, rehearsal, {}, log);
  if (ranking.empty()) return std::nullopt;

  const auto winner = std::find_if(ranking.begin(), ranking.end(), [&](const TimedPlan& timed) {
    return IsConfirmed(timed.plan, ranking, rehearsal, log);
  });
  if (logs) {
    std::fprintf(stderr, "jaxdnn: tuned %s, in us:%s\n", problem.c_str(), log.str().c_str());
  }
  if (winner == ranking.end()) throw Disagreement("cuDNN's engines disagree on the result");
  return *winner;
}

void Rehearse(const Handle& handle, const GraphOp& op, const Call& call, const Plan& plan) {
  Rehearsal rehearsal(handle, op, call);
  if (rehearsal.has_memory() && rehearsal.MakeRoomFor(plan)) rehearsal.RunAfresh(plan);
}

}  // namespace jaxdnn::cudnn
