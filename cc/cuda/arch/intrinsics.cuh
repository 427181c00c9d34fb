// The few operations that have no portable spelling.

#pragma once

#include "common/numeric.h"

namespace jaxdnn::cuda {

__device__ __forceinline__ char* SharedMemory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

// The shuffle tells the compiler that a warp's lanes agree on it.
__device__ __forceinline__ int OwnWarp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Hides how a value came about from the optimiser. It costs no instruction.
__device__ __forceinline__ unsigned Opaque(unsigned value) {
  asm("" : "+r"(value));
  return value;
}

// Keeps the optimiser from computing a value again at each use.
__device__ __forceinline__ void KeepInRegister(float& value) { asm volatile("" : "+f"(value)); }

// The barrier of a cooperative launch. NVRTC cannot compile cooperative_groups.h without CCCL.
//
// The driver passes the address of a counter in two registers. The blocks' additions total 2^31, so
// its top bit flips when the last one arrives, and it is ready for the next barrier.
__device__ __forceinline__ void SyncGrid() {
  __syncthreads();
  if (threadIdx.x == 0) {
    uint32_t high, low, before, now;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    const uint64_t counter = (uint64_t{high} << 32 | low) + 4;
    const uint32_t share = blockIdx.x == 0 ? 0x80000000 - (gridDim.x - 1) : 1;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(share)
                 : "memory");
    do {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
    } while (((before ^ now) & 0x80000000) == 0);
  }
  __syncthreads();
}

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

// Orders this thread's accesses to shared memory before those of TMA and the tensor cores.
// It also waits for the thread's accesses to global memory, so those should come after it.
__device__ __forceinline__ void PublishWrites() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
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
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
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
  asm("mapa.u64 %0, %0, %1;" : "+l"(local) : "r"(rank));
#endif
  return local;
}

}  // namespace jaxdnn::cuda
