// CUDA's threads on one CPU thread. Each is a coroutine that gives way at a barrier.
//
// A warp runs as far as it can before the next one starts, so a missing barrier shows.

#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Dim3 {
  unsigned x, y, z;
};

inline Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Copy {
  void* to;
  char bytes[16];
  int size;
};

struct Thread {
  enum State { kReady, kAtWarpBarrier, kPolling, kAtBlockBarrier, kAtGridBarrier, kDone };
  static constexpr int kStackBytes = 1 << 17;

  State state;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  std::vector<std::vector<Copy>> batches;  // The copies in flight. The last batch is still open.
  const void* offer;                       // To the others of its warp.
};

inline std::vector<Thread> threads;
inline int running;
inline ucontext_t scheduler;
inline std::function<void()> kernel, collective;
inline std::vector<char> shared;
inline const char* fault = "";
inline bool has_progressed;  // Whether a ring has changed, so that polling it again may help.

inline void Wait(Thread::State state) {
  threads[running].state = state;
  swapcontext(&threads[running].context, &scheduler);
}

// A thread that fails never returns.
inline void Require(bool condition, const char* message) {
  if (condition) return;
  fault = message;
  Wait(Thread::kDone);
}

inline void RequireShared(const void* address, int bytes) {
  const auto at = static_cast<const char*>(address) - shared.data();
  Require(at >= 0 && at + bytes <= std::ssize(shared), "an access lies outside shared memory");
  Require(at % bytes == 0, "an access to shared memory is misaligned");
}

// Once all lanes have made their offers, calls f(offers), with a pointer to each lane's.
template <typename Offer, typename F>
void Collectively(Offer& offer, F f) {
  threads[running].offer = &offer;
  collective = [f, first = running / 32 * 32] {
    Offer* offers[32];
    for (int lane = 0; lane < 32; ++lane) offers[lane] = (Offer*)threads[first + lane].offer;
    f(offers);
  };
  Wait(Thread::kAtWarpBarrier);
}

inline void RunWarp(int first, int end) {
  while (!*fault) {
    int waiting = 0;
    for (running = first; running < end; ++running) {
      const unsigned i = running;
      threadIdx = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
      if (threads[i].state == Thread::kReady) swapcontext(&scheduler, &threads[i].context);
      waiting += threads[i].state == Thread::kAtWarpBarrier;
    }
    if (waiting == 0 || *fault) return;
    if (waiting < 32) {
      fault = "only a part of a warp reached a collective instruction";
      return;
    }
    collective();
    for (int i = first; i < end; ++i) threads[i].state = Thread::kReady;
  }
}

inline bool Wake(Thread::State state) {
  bool any = false;
  for (Thread& thread : threads) {
    if (thread.state == state) thread.state = Thread::kReady, any = true;
  }
  return any;
}

inline void StartBlock(int shared_bytes) {
  shared.assign(shared_bytes, -1);  // That is a NaN in every type.
  threads.resize(blockDim.x * blockDim.y * blockDim.z);
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, Thread::kStackBytes};
    makecontext(&thread.context, [] { kernel(), Wait(Thread::kDone); }, 0);
    thread.state = Thread::kReady;
    thread.batches = {{}};
  }
}

// A block that has come to the grid's barrier.
struct Paused {
  Dim3 index;
  std::vector<Thread> threads;
  std::vector<char> shared;
};

inline void RunBlock(std::deque<Paused>& paused) {
  while (!*fault) {
    const int count = threads.size();
    has_progressed = false;
    for (int i = 0; i < count; i += 32) RunWarp(i, std::min(i + 32, count));
    if (Wake(Thread::kPolling)) {
      if (!has_progressed && !*fault) fault = "the block waits for ever";
    } else if (!Wake(Thread::kAtBlockBarrier)) {
      if (Wake(Thread::kAtGridBarrier)) {
        paused.push_back({blockIdx, std::move(threads), std::move(shared)});
      }
      return;
    }
  }
}

// Returns the first fault, or "".
template <typename Parameters>
const char* Launch(void (*function)(Parameters), const Parameters& p, Dim3 blocks, Dim3 block,
                   int shared_bytes) {
  kernel = [&] { function(p); };
  gridDim = blocks;
  blockDim = block;
  fault = "";
  std::deque<Paused> paused;
  for (unsigned i = 0; i < blocks.x * blocks.y * blocks.z && !*fault; ++i) {
    blockIdx = {i % blocks.x, i / blocks.x % blocks.y, i / blocks.x / blocks.y};
    StartBlock(shared_bytes);
    RunBlock(paused);
  }
  while (!paused.empty() && !*fault) {
    blockIdx = paused.front().index;
    threads.swap(paused.front().threads);
    shared.swap(paused.front().shared);
    paused.pop_front();
    RunBlock(paused);
  }
  return fault;
}

}  // namespace emulator

inline void __syncthreads() { emulator::Wait(emulator::Thread::kAtBlockBarrier); }

inline uint32_t __ldg(const uint32_t* address) { return *address; }

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

inline void __syncwarp() {
  int nothing;
  emulator::Collectively(nothing, [](int**) {});
}

template <typename V>
V __shfl_sync(unsigned, V value, int from) {
  struct Offer {
    V given, taken;
    int from;
  } offer = {value, value, from};
  emulator::Collectively(offer, [](Offer** offers) {
    for (int lane = 0; lane < 32; ++lane) offers[lane]->taken = offers[offers[lane]->from]->given;
  });
  return offer.taken;
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned offer = vote;
  emulator::Collectively(offer, [](unsigned** offers) {
    unsigned votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= *offers[lane] << lane;
    for (int lane = 0; lane < 32; ++lane) *offers[lane] = votes;
  });
  return offer;
}

template <typename V>
V __shfl_xor_sync(unsigned lanes, V value, int bits) {
  return __shfl_sync(lanes, value, emulator::running % 32 ^ bits);
}
