// Kernels that reduce along the rows of (rows, width) and then map them.
//
// A row belongs to part of a warp, to a block, or to a cluster of blocks, by its length. Each
// thread holds a few vectors of it in registers, so a row that fits is read once. A longer one is
// taken in rounds, and the second pass runs through them backwards, while they are still in L2.

#pragma once

#include "cuda/intrinsics.cuh"
#include "cuda/pack.cuh"

namespace jaxdnn::cuda {

constexpr int kMostRowThreads = 512;

template <int V>
constexpr int kHeld = V == 1 ? 8 : 4;

struct RowPlan {
  int64_t rows, width;
  int lane_bits;  // A block gives a row 2^lane_bits threads.
  int cluster, cluster_bits, rounds;
  Grid grid;
};

template <int V>
RowPlan PlanRows(int64_t rows, int64_t width) {
  Require(width > 0 && width < 1 << 30, "a row must have at least 1 element, and fewer than 2^30");
  const int64_t threads = CeilDiv(width / V, kHeld<V>);
  const int most_blocks = CurrentDevice().major >= 9 ? 8 : 1;
  RowPlan plan = {rows, width, 0, 1};
  // Small blocks come first: a multiprocessor then has several, and some load while others sum.
  while (plan.lane_bits < 8 && threads > 1 << plan.lane_bits) ++plan.lane_bits;
  while (plan.cluster < most_blocks && threads > plan.cluster << plan.lane_bits) {
    plan.cluster *= 2, ++plan.cluster_bits;
  }
  if (threads > plan.cluster << plan.lane_bits) ++plan.lane_bits;
  plan.rounds = CeilDiv(threads, plan.cluster << plan.lane_bits);
  const int lanes = 1 << plan.lane_bits, block = lanes > 32 ? lanes : 128;
  const int64_t blocks = CeilDiv(rows, block / lanes) * plan.cluster;
  Require(blocks < int64_t{1} << 31, "there are too many rows");
  plan.grid = {dim3(blocks), dim3(block), plan.cluster * block / 32 * 3 * int{sizeof(double)},
               false, dim3(plan.cluster)};
  return plan;
}

template <typename A, int N>
struct Tuple {
  A values[N];
  __device__ A& operator[](int i) { return values[i]; }
  __device__ A operator[](int i) const { return values[i]; }
};

struct Plus {
  template <typename A>
  __device__ A operator()(A a, A b) const {
    return a + b;
  }
};

template <typename T, int V>
class Row {
 public:
  using Held = Pack<T, V>[kHeld<V>];

  int64_t index;

  // With `meets`, every thread must call Reduce once.
  __device__ explicit Row(const RowPlan& plan, bool meets = true) : plan_(plan) {
    const int rank = this->rank();
    index = int64_t{blockIdx.x >> plan.cluster_bits} * (blockDim.x >> plan.lane_bits) +
            (threadIdx.x >> plan.lane_bits);
    first_ = ((rank << plan.lane_bits) + (threadIdx.x & ((1 << plan.lane_bits) - 1))) * V;
    start_ = index * plan.width;
    step_ = (plan.cluster << plan.lane_bits) * V;
    end_ = index < plan.rows ? plan.width : 0;
    if (meets && plan.cluster > 1) MarkStarted();
  }

  __device__ bool Exists() const { return end_ > 0; }
  __device__ bool Leads() const { return Exists() && first_ == 0; }
  template <typename U>
  __device__ U* Of(U* array) const {
    return array + start_;
  }

  // Calls f(k, column) for each vector k that the thread has in a round.
  template <typename F>
  __device__ __forceinline__ void ForEach(int round, F f) const {
    Each<kHeld<V>>([&](int k) {
      const int column = first_ + (round * kHeld<V> + k) * step_;
      if (column < end_) f(k, column);
    });
  }

  __device__ __forceinline__ void Fetch(const T* array, int round, Held& held) const {
    ForEach(round, [&](int k, int column) { held[k] = *Packs<V>(Of(array) + column); });
  }

  // Gives every thread of the row the merge of all their parts. merge(part, combine) must do that
  // for a group of threads, over which combine(value, op) reduces one number.
  template <typename A, int N, typename Merge>
  __device__ __forceinline__ Tuple<A, N> Reduce(Tuple<A, N> part, Tuple<A, N> nothing,
                                                Merge merge) const {
    auto across_warp = [](int lane_bits) {
      return [=](A value, auto op) {
        Each<5>([&](int bit) {
          if (bit < lane_bits) value = op(value, __shfl_xor_sync(~0u, value, 1 << bit));
        });
        return value;
      };
    };
    if (plan_.lane_bits <= 5) return merge(part, across_warp(plan_.lane_bits));
    part = merge(part, across_warp(5));

    // Every block of the cluster gets every warp's part, and then each warp merges them all.
    auto* table = reinterpret_cast<Tuple<A, N>*>(SharedMemory());
    const int lane = threadIdx.x % 32, warp_bits = plan_.lane_bits - 5;
    Tuple<A, N>* entry = table + (rank() << warp_bits) + threadIdx.x / 32;
    if (plan_.cluster > 1) {
      AwaitStarted();
      if (lane < plan_.cluster) *InBlock(entry, lane) = part;
      SyncCluster();
    } else {
      if (lane == 0) *entry = part;
      __syncthreads();
    }
    const int count = plan_.cluster << warp_bits;
    if (count <= 32) return merge(lane < count ? table[lane] : nothing, across_warp(5));
    part = nothing;
    for (int i = 0; i < count / 32; ++i) {
      const Tuple<A, N> next = merge(table[32 * i + lane], across_warp(5));
      if (lane == i) part = next;
    }
    return merge(part, across_warp(5));
  }

  template <typename A, int N>
  __device__ __forceinline__ Tuple<A, N> Sum(Tuple<A, N> part) const {
    return Reduce(part, {}, [](Tuple<A, N> sums, auto combine) {
      Each<N>([&](int i) { sums[i] = combine(sums[i], Plus()); });
      return sums;
    });
  }

 private:
  __device__ int rank() const { return blockIdx.x & (plan_.cluster - 1); }

  const RowPlan& plan_;
  int64_t start_;
  int first_, step_, end_;
};

// Calls f(Vector<T, V>, plan) for the rows of `array`.
template <typename F>
void DispatchRows(const Call& call, const Buffer& array, F f) {
  DispatchVector(call, array.type, array.shape[1], [&](auto vector) {
    f(vector, PlanRows<decltype(vector)::V>(call.groups * array.shape[0], array.shape[1]));
  });
}

}  // namespace jaxdnn::cuda
