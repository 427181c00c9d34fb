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
  int cluster, rounds;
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
  while (plan.cluster < most_blocks && threads > plan.cluster << plan.lane_bits) plan.cluster *= 2;
  if (threads > plan.cluster << plan.lane_bits) ++plan.lane_bits;
  plan.rounds = CeilDiv(threads, plan.cluster << plan.lane_bits);
  const int lanes = 1 << plan.lane_bits, block = lanes > 32 ? lanes : 128;
  const int64_t blocks = CeilDiv(rows, block / lanes) * plan.cluster;
  Require(blocks < int64_t{1} << 31, "there are too many rows");
  plan.grid = {dim3(blocks), dim3(block), kMostRowThreads / 32 * 4 * sizeof(double), false,
               plan.cluster};
  return plan;
}

template <typename A, int N>
struct Tuple {
  A values[N];
  __device__ A& operator[](int i) { return values[i]; }
  __device__ A operator[](int i) const { return values[i]; }
};

template <typename T, int V>
class Row {
 public:
  using Held = Pack<T, V>[kHeld<V>];

  int64_t index;

  __device__ explicit Row(const RowPlan& plan) : plan_(plan) {
    const int rank = blockIdx.x & (plan.cluster - 1);
    index = int64_t{blockIdx.x / plan.cluster} * (blockDim.x >> plan.lane_bits) +
            (threadIdx.x >> plan.lane_bits);
    first_ = ((rank << plan.lane_bits) + (threadIdx.x & ((1 << plan.lane_bits) - 1))) * V;
    step_ = (plan.cluster << plan.lane_bits) * V;
    end_ = index < plan.rows ? plan.width : 0;
  }

  // A block's shared memory must outlast the reads of the others in its cluster.
  __device__ ~Row() {
    if (plan_.cluster > 1) SyncCluster();
  }

  __device__ bool Exists() const { return end_ > 0; }
  __device__ bool Leads() const { return Exists() && first_ == 0; }
  template <typename U>
  __device__ U* Of(U* array) const {
    return array + index * plan_.width;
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

  // Gives every thread of the row the merge of all their parts, with the same bits.
  template <typename A, int N, typename Merge>
  __device__ __forceinline__ Tuple<A, N> Reduce(Tuple<A, N> part, Tuple<A, N> nothing,
                                                Merge merge) const {
    auto across_warp = [&](int lanes) {
      for (int gap = 1; gap < lanes; gap *= 2) {
        Tuple<A, N> other;
        Each<N>([&](int i) { other[i] = __shfl_xor_sync(~0u, part[i], gap); });
        const bool upper = threadIdx.x & gap;
        part = merge(upper ? other : part, upper ? part : other);
      }
    };
    across_warp(Min(1 << plan_.lane_bits, 32));
    if (plan_.lane_bits <= 5) return part;

    auto* table = reinterpret_cast<Tuple<A, N>*>(SharedMemory());
    const int warp_bits = plan_.lane_bits - 5;
    if (threadIdx.x % 32 == 0) table[threadIdx.x / 32] = part;
    plan_.cluster > 1 ? SyncCluster() : __syncthreads();
    part = nothing;
    for (int i = threadIdx.x % 32; i < plan_.cluster << warp_bits; i += 32) {
      Tuple<A, N>* entry = table + (i & ((1 << warp_bits) - 1));
      part = merge(part, *(plan_.cluster > 1 ? InBlock(entry, i >> warp_bits) : entry));
    }
    across_warp(32);
    return part;
  }

  template <typename A, int N>
  __device__ __forceinline__ Tuple<A, N> Sum(Tuple<A, N> part) const {
    return Reduce(part, {}, [](Tuple<A, N> a, Tuple<A, N> b) {
      Each<N>([&](int i) { a[i] += b[i]; });
      return a;
    });
  }

 private:
  const RowPlan& plan_;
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
