// A thread's view of a ColumnPlan: its rows of one vector of channels, and sums down the columns.

#pragma once

#include "cuda/column_plan.h"
#include "cuda/intrinsics.cuh"
#include "cuda/pack.cuh"

namespace jaxdnn::cuda {

// Calls use(i) for each step, with fetch(i + kAhead) already under way.
template <int kAhead, typename Fetch, typename Use>
__device__ __forceinline__ void Sweep(int steps, Fetch fetch, Use use) {
  for (int i = 0; i < kAhead; ++i) {
    if (i < steps) fetch(i);
    EndCopyBatch();
  }
  for (int i = 0; i < steps; ++i) {
    AwaitCopies<kAhead - 1>();
    use(i);
    if (i + kAhead < steps) fetch(i + kAhead);
    EndCopyBatch();
  }
}

// A thread's private slots for one array. The first steps each keep a slot, and the rest share a
// ring of kRing. A second pass that runs backwards so finds its first steps in the ring, the next
// in L2, and its last in their slots.
template <typename P, int kRing>
class Slots {
 public:
  __device__ Slots(int first, int count)
      : base_(reinterpret_cast<P*>(SharedMemory() + first * kSlotBytes) + threadIdx.x),
        kept_(count - kRing) {}

  __device__ P& operator[](int step) const {
    return base_[Min(step, kept_ + ((step - kept_) & (kRing - 1))) * kColumnThreads];
  }

  // Whether a step is still here after a forward sweep of `steps`.
  __device__ bool Holds(int step, int steps) const { return step < kept_ || step >= steps - kRing; }

 private:
  P* base_;
  int kept_;
};

template <typename T, int V>
class Column {
 public:
  using A = Wide<T>;

  int64_t channel;  // Indexes (samples, channels).
  int steps;
  bool active;  // Whether the thread has channels at all.

  __device__ Column(const ColumnPlan& plan, int wave) : plan_(plan), wave_(wave) {
    split_ = blockIdx.x % plan.splits;
    lane_ = threadIdx.x / plan.tile;
    column_ = threadIdx.x % plan.tile * V;
    const int64_t unit = int64_t{wave} * (gridDim.x / plan.splits) + blockIdx.x / plan.splits;
    const int64_t sample = unit / plan.tiles;
    const int64_t within = (unit - sample * plan.tiles) * width() + column_;
    const int64_t row = split_ * plan.lanes + lane_, stride = plan.splits * plan.lanes;
    active = unit < plan.units && lane_ < plan.lanes && within < plan.channels;
    channel = sample * plan.channels + within;
    top_ = sample * plan.rows * plan.channels + within;
    first_ = top_ + row * plan.channels;
    pitch_ = stride * plan.channels;
    steps = active ? CeilDiv(plan.rows - row, stride) : 0;
  }

  static __device__ int Waves(const ColumnPlan& plan) {
    return CeilDiv(plan.units, gridDim.x / plan.splits);
  }

  __device__ int64_t At(int step) const { return first_ + step * pitch_; }

  // Where the first row has the first channel of the run that holds this thread's channel i.
  __device__ int64_t Corner(int i) const { return top_ + i - (column_ + i) % plan_.pooled; }

  // One thread of a unit writes each channel's results.
  __device__ bool Leads() const { return active && lane_ == 0 && split_ == 0; }
  __device__ bool InFirstLane() const { return active && lane_ == 0; }

  // The number of rows that one block of the unit has.
  __device__ int64_t RowsOf(int split) const {
    const int stride = plan_.splits * plan_.lanes;
    const int64_t whole = plan_.rows / stride;
    const int rest = plan_.rows - whole * stride;
    return whole * plan_.lanes + Clamp(rest - split * plan_.lanes, 0, plan_.lanes);
  }
  __device__ int64_t BlockRows() const { return RowsOf(split_); }

  // Gives every thread the block's sum for its channels, each summed over its run of `pooled`.
  // The order is fixed, so the bits repeat.
  __device__ void Sum(A (&values)[V], int pooled = 1) const {
    A* table = reinterpret_cast<A*>(SharedMemory());
    const int columns = width();
    int parts = Clamp(kColumnThreads / columns, 1, Min(plan_.lanes, 8));
    __syncthreads();
    if (!active) Each<V>([&](int i) { values[i] = 0; });
    if (lane_ < plan_.lanes) Store(table + lane_ * columns + column_, values);
    __syncthreads();
    for (int at = threadIdx.x; at < parts * columns; at += kColumnThreads) {
      A sum = 0;
      for (int i = at; i < plan_.lanes * columns; i += parts * columns) sum += table[i];
      table[at] = sum;
    }
    __syncthreads();
    if (pooled > 1) {
      SumRuns(table, parts, pooled);
      parts = 1;
    }
    Load(table + column_, values);
    for (int part = 1; part < parts; ++part) {
      A more[V];
      Load(table + part * columns + column_, more);
      Each<V>([&](int i) { values[i] += more[i]; });
    }
    __syncthreads();
  }

  // Publishes the block's two results and waits for the grid. Then the lanes share out the
  // unit's blocks, and take(split, a, b) sees each one's results once.
  template <typename Take>
  __device__ void Exchange(const A (&a)[V], const A (&b)[V], Take take) const {
    const int64_t leader = wave_ % 2 * gridDim.x + blockIdx.x - split_;
    A* unit = static_cast<A*>(plan_.partials) + leader * 2 * width() + column_;
    if (InFirstLane()) {
      Store(unit + split_ * 2 * width(), a);
      Store(unit + (split_ * 2 + 1) * width(), b);
    }
    SyncGrid();
    for (int split = lane_; active && split < plan_.splits; split += plan_.lanes) {
      A first[V], second[V];
      Load(unit + split * 2 * width(), first);
      Load(unit + (split * 2 + 1) * width(), second);
      take(split, first, second);
    }
  }

  // Gives every thread the sums over all rows of its unit.
  __device__ void SumUnit(A (&a)[V], A (&b)[V]) const {
    Sum(a), Sum(b);
    if (plan_.splits == 1) return;
    A all_a[V] = {}, all_b[V] = {};
    Exchange(a, b, [&](int, const A(&first)[V], const A(&second)[V]) {
      Each<V>([&](int i) { all_a[i] += first[i], all_b[i] += second[i]; });
    });
    Sum(all_a), Sum(all_b);
    Each<V>([&](int i) { a[i] = all_a[i], b[i] = all_b[i]; });
  }

 private:
  __device__ int width() const { return plan_.tile * V; }

  // One warp adds up each run, and writes the total over the run's place in the first part.
  __device__ void SumRuns(A* table, int parts, int pooled) const {
    const int lane = threadIdx.x % 32;
    for (int run = threadIdx.x / 32 * pooled; run < width(); run += kColumnThreads / 32 * pooled) {
      A sum = 0;
      for (int i = lane; i < pooled; i += 32) {
        for (int part = 0; part < parts; ++part) sum += table[part * width() + run + i];
      }
      for (int gap = 16; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
      for (int i = lane; i < pooled; i += 32) table[run + i] = sum;
    }
    __syncthreads();
  }

  const ColumnPlan& plan_;
  int wave_, split_, lane_, column_;
  int64_t top_, first_, pitch_;
};

}  // namespace jaxdnn::cuda
