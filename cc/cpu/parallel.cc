#include "cpu/parallel.h"

#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#include "common/numeric.h"

namespace jaxdnn::cpu {
namespace {

constexpr double kLeastTaskCost = 30'000;  // Less does not repay waking a thread.
constexpr int kTasksPerThread = 8;

// A helper may start after the loop is over. It then finds no task, and touches only this.
struct Loop {
  const std::function<void(int64_t, int64_t)>* f;
  int64_t count, size, tasks;
  std::atomic<int64_t> next = 0, done = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;

  void Work() {
    for (int64_t task; (task = next++) < tasks; ++done) {
      try {
        (*f)(task* size, Min((task + 1) * size, count));
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
    }
  }
};

}  // namespace

void ParallelFor(const Call& call, int64_t count, int64_t cost,
                 const std::function<void(int64_t, int64_t)>& f) {
  const double most = Min<int64_t>(count, kTasksPerThread * call.threads);
  const int64_t tasks = Min(most, static_cast<double>(count) * cost / kLeastTaskCost);
  if (count == 0) return;
  if (tasks < 2 || call.threads < 2) return f(0, count);
  const auto loop = std::make_shared<Loop>();
  loop->f = &f, loop->count = count, loop->size = CeilDiv(count, tasks);
  loop->tasks = CeilDiv(count, loop->size);
  for (int64_t i = 1; i < Min(call.threads, loop->tasks); ++i) {
    call.schedule([loop] { loop->Work(); });
  }
  // The caller waits only for tasks that are running, so a busy pool cannot deadlock it.
  loop->Work();
  while (loop->done < loop->tasks) std::this_thread::yield();
  if (loop->error) std::rethrow_exception(loop->error);
}

}  // namespace jaxdnn::cpu
