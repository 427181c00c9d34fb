#include "cudnn/tuner.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <limits>

#include "cuda/timing.h"

namespace jaxdnn::cudnn {
namespace {

constexpr int kCandidatesPerVariant = 32;
constexpr std::chrono::milliseconds kPatience{2500};  // For each variant, after its first plan.

// The call's own buffers hold other ops' data at this stage, so timing needs copies.
std::optional<Call> Rehearsal(const Call& call) {
  Call copy = call;
  copy.groups = 1;
  copy.workspace = nullptr;
  copy.workspace_bytes = 0;
  for (Buffer& buffer : copy.buffers) {
    buffer.data = call.allocate(buffer.bytes());
    if (!buffer.data) return std::nullopt;
    cuda::FillWithNoise(copy, buffer);
  }
  return copy;
}

}  // namespace

std::optional<Plan> Tune(const Handle& handle, const Call& call,
                         const std::vector<Variant>& variants, const std::string& problem) {
  using Clock = std::chrono::steady_clock;
  static const bool logs = std::getenv("JAXDNN_LOG_TUNING");
  std::optional<Call> rehearsal = Rehearsal(call);
  if (!rehearsal) return std::nullopt;

  int64_t refused_bytes = std::numeric_limits<int64_t>::max();
  auto has_room = [&](int64_t bytes) {
    if (bytes <= rehearsal->workspace_bytes) return true;
    void* memory = bytes < refused_bytes ? call.allocate(bytes) : nullptr;
    if (!memory) refused_bytes = Min(refused_bytes, bytes);
    if (memory) rehearsal->workspace = memory, rehearsal->workspace_bytes = bytes;
    return memory != nullptr;
  };

  std::optional<Plan> best;
  float least = std::numeric_limits<float>::infinity();
  std::ostringstream log;
  for (size_t index = 0; index < variants.size(); ++index) {
    const auto deadline = Clock::now() + kPatience;
    PlanSearch search(handle, call, variants[index], index);
    for (int timed = 0; timed < kCandidatesPerVariant && (!timed || Clock::now() < deadline);) {
      const std::optional<Plan> plan = search.Next();
      if (!plan) break;
      if (!has_room(plan->workspace_bytes)) continue;
      log << " " << index << "/" << plan->id.rank << "/e" << plan->id.engine << "=";
      try {
        const float time = cuda::Microseconds(call, least, [&] { plan->Run(handle, *rehearsal); });
        if (time < least) least = time, best = plan;
        log << static_cast<int>(time);
        ++timed;
      } catch (const std::runtime_error& error) {
        log << "(" << error.what() << ")";
      }
    }
  }
  if (logs)
    std::fprintf(stderr, "jaxdnn: tuned %s, in us:%s\n", problem.c_str(), log.str().c_str());
  return best;
}

}  // namespace jaxdnn::cudnn
