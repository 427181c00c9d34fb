// The few operations that have no portable spelling.

#pragma once

#include <cooperative_groups.h>

#include "cuda/runtime.h"

namespace jaxdnn::cuda {

template <typename... Parameters>
void Launch(const Call& call, void (*kernel)(Parameters...), const Grid& grid,
            std::decay_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  LaunchKernel(reinterpret_cast<const void*>(kernel), grid, pointers, StreamOf(call));
}

__device__ __forceinline__ char* SharedMemory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

__device__ __forceinline__ void SyncGrid() { cooperative_groups::this_grid().sync(); }

// Starts a copy from global to shared memory. It lands once AwaitCopies covers its batch.
template <typename P>
__device__ __forceinline__ void CopyAsync(P* to, const P* from) {
  const unsigned address = __cvta_generic_to_shared(to);
  if constexpr (sizeof(P) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  } else if constexpr (sizeof(P) >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from),
                 "n"(sizeof(P))
                 : "memory");
  } else {
    *to = *from;
  }
}

__device__ __forceinline__ void EndCopyBatch() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's batches but the latest `kPending`.
template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Code for cards before Hopper is never launched in clusters. A block may write to another's
// shared memory once that has started: all call MarkStarted, and later AwaitStarted.
__device__ __forceinline__ void MarkStarted() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

__device__ __forceinline__ void AwaitStarted() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void SyncCluster() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().sync();
#endif
}

// Along x. Without clusters, each block is one.
__device__ __forceinline__ unsigned ClusterIndex() {
#if __CUDA_ARCH__ >= 900
  return __clusterIdx().x;
#else
  return blockIdx.x;
#endif
}

__device__ __forceinline__ int RankInCluster() {
#if __CUDA_ARCH__ >= 900
  return __clusterRelativeBlockRank();
#else
  return 0;
#endif
}

// The address that `local`, in shared memory, has in another block of the cluster.
template <typename T>
__device__ __forceinline__ T* InBlock(T* local, int rank) {
#if __CUDA_ARCH__ >= 900
  return cooperative_groups::this_cluster().map_shared_rank(local, rank);
#else
  return local;
#endif
}

}  // namespace jaxdnn::cuda
