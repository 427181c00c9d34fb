// Hopper's copy engine and warpgroup products, for kernels in which one warp feeds the others.
//
// Both work on panels: rows of 64 16-bit elements in shared memory, aligned to 1024 bytes, in which
// vector v of row r lies at place v ^ r % 8.

#pragma once

#include "cuda/intrinsics.cuh"
#include "cuda/pack.cuh"
#include "cuda/tensor_map.h"

// Code for other cards holds these kernels too, but empty.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
#define JAXDNN_COMPILING_HOPPER
#endif

namespace jaxdnn::cuda::hopper {

constexpr int kRowBytes = 2 * kPanelColumns;
constexpr int kConsumerWarps = 16;
constexpr int kThreads = 32 * (kConsumerWarps + 1);
constexpr int kMostSlots = 16;
constexpr int kHeaderBytes = 2048;  // The barriers, and in the second half a kernel's own table.

#ifdef JAXDNN_COMPILING_HOPPER

__device__ __forceinline__ uint32_t SharedAddress() {
  return __cvta_generic_to_shared(SharedMemory());
}

__device__ __forceinline__ int Swizzled(int row, int vector) {
  return row * kRowBytes + (vector ^ (row & 7)) * 16;
}

// Makes this thread's writes to shared memory visible to the copy engine and the tensor cores.
// It also waits for the thread's accesses to global memory, so those should come after it.
__device__ __forceinline__ void PublishWrites() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void SyncConsumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * kConsumerWarps) : "memory");
}

// One thread's place in a ring of slots, which the producer fills and every consumer warp frees.
class Ring {
 public:
  // Called by all threads of the block.
  static __device__ void SetUp(int consumer_warps) {
    if (SharedAddress() % 1024) __trap();
    if (threadIdx.x < 2 * kMostSlots) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress() + 8 * threadIdx.x),
          "r"(threadIdx.x < kMostSlots ? 1 : consumer_warps)
          : "memory");
    }
    PublishWrites();
    __syncthreads();
  }

  __device__ Ring(int first, int end) : first_(first), end_(end), slot_(first) {}

  // The producer waits for the next slot to be free, and says how many bytes will arrive in it.
  __device__ int Claim(int bytes) {
    Await(Filled(slot_) + 8 * kMostSlots, lap_ ^ 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Filled(slot_)),
                 "r"(bytes)
                 : "memory");
    return Advance();
  }

  // Starts to copy a box into the claimed `slot`, at the address `to`.
  static __device__ void Load(int slot, uint32_t to, const CUtensorMap& map, int row, int column) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
        "l"(&map), "r"(column), "r"(row), "r"(Filled(slot))
        : "memory");
  }

  // A consumer waits for the next slot to be filled.
  __device__ int Take() {
    Await(Filled(slot_), lap_);
    return Advance();
  }

  // Called by whole warps.
  static __device__ void Free(int slot) {
    __syncwarp();
    if (threadIdx.x % 32) return;
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(Filled(slot) + 8 * kMostSlots)
                 : "memory");
  }

 private:
  static __device__ uint32_t Filled(int slot) { return SharedAddress() + 8 * slot; }

  static __device__ void Await(uint32_t barrier, int parity) {
    for (int done = 0; !done;) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
          "p;}"
          : "=r"(done)
          : "r"(barrier), "r"(parity)
          : "memory");
    }
  }

  __device__ int Advance() {
    const int slot = slot_++;
    if (slot_ == end_) slot_ = first_, lap_ ^= 1;
    return slot;
  }

  int first_, end_, slot_, lap_ = 0;
};

// What lies outside the array is dropped.
__device__ __forceinline__ void StoreBox(uint32_t from, const CUtensorMap& map, int row,
                                         int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until the boxes that this thread stored have left shared memory.
__device__ __forceinline__ void AwaitStores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void StoreFragments(uint32_t row, const uint32_t (&f)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row),
               "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3])
               : "memory");
}

// A warpgroup's 64x64 sums. Warp w has rows 16 * w on, and values[4 * j + i] are the sums of
// MultiplyAdd (tensor_cores.cuh) for columns 8 * j on.
struct Sums {
  float values[32];

  __device__ __forceinline__ void Begin() {
    Pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }

  // Adds the product of two panels over 16 of their columns, or with kOverRows, of their rows.
  template <typename T, bool kOverRows>
  __device__ __forceinline__ void Add(uint32_t a, uint32_t b) {
#define JAXDNN_FOUR(i) \
  "+f"(values[i]), "+f"(values[i + 1]), "+f"(values[i + 2]), "+f"(values[i + 3])
#define JAXDNN_WGMMA(type)                                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                         \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,"          \
               "%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, %32, %33, 1, 1, 1, %34, %34;"    \
               : JAXDNN_FOUR(0), JAXDNN_FOUR(4), JAXDNN_FOUR(8), JAXDNN_FOUR(12), JAXDNN_FOUR(16), \
                 JAXDNN_FOUR(20), JAXDNN_FOUR(24), JAXDNN_FOUR(28)                                 \
               : "l"(Describe(a)), "l"(Describe(b)), "n"(int{kOverRows}))
    if constexpr (std::is_same_v<T, __half>) {
      JAXDNN_WGMMA("f16");
    } else {
      JAXDNN_WGMMA("bf16");
    }
#undef JAXDNN_WGMMA
#undef JAXDNN_FOUR
  }

  __device__ __forceinline__ void Commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  __device__ __forceinline__ void Await() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    Pin();
  }

 private:
  // Keeps the compiler from moving the values' uses across this point.
  __device__ __forceinline__ void Pin() {
    Each<32>([&](int i) { asm volatile("" : "+f"(values[i])::"memory"); });
  }

  // The address, 1024 bytes between groups of eight rows, and the 128-byte swizzle.
  static __device__ __forceinline__ uint64_t Describe(uint32_t address) {
    return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | 1024 / 16 << 16 |
           (address & 0x3ffff) / 16;
  }
};

#endif  // JAXDNN_COMPILING_HOPPER

}  // namespace jaxdnn::cuda::hopper
