// Hopper's tensor memory accelerator (TMA), for kernels in which one warp feeds the others.
//
// It works on panels: rows of 64 16-bit elements in shared memory, aligned to 1024 bytes, in which
// vector v of row r lies at place v ^ r % 8. panels.cuh has narrower ones.

#pragma once

#include "cuda/arch/pack.cuh"
#include "cuda/arch/ring.cuh"

namespace jaxdnn::cuda {

// The driver's CUtensorMap, which the launcher fills in.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

constexpr int kPanelColumns = 64;
constexpr int kRowBytes = 2 * kPanelColumns;
constexpr int kConsumerWarps = 16;

struct Pixel {
  int image, row, column;
};

__device__ __forceinline__ int Swizzled(int row, int vector) {
  return row * kRowBytes + (vector ^ (row & 7)) * 16;
}

__device__ __forceinline__ void SyncConsumers() { SyncWarps(1, kConsumerWarps); }

// Starts to copy a box into a ring's `slot`, at the address `to`. What lies outside the array is 0.
__device__ __forceinline__ void LoadBox(int slot, uint32_t to, const TensorMap& map, int row,
                                        int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(Ring::Filled(slot))
      : "memory");
}

__device__ __forceinline__ void LoadBox(int slot, uint32_t to, const TensorMap& map, Pixel at,
                                        int channel) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(channel), "r"(at.column), "r"(at.row), "r"(at.image), "r"(Ring::Filled(slot))
      : "memory");
}

__device__ __forceinline__ void LoadVolumeBox(int slot, uint32_t to, const TensorMap& map,
                                              const int (&at)[4], int channel) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(&map), "r"(channel), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]),
      "r"(Ring::Filled(slot))
      : "memory");
}

// What lies outside the array is dropped.
__device__ __forceinline__ void StoreBox(uint32_t from, const TensorMap& map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ __forceinline__ void StoreBox(uint32_t from, const TensorMap& map, Pixel at,
                                         int channel) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(channel), "r"(at.column), "r"(at.row), "r"(at.image), "r"(from)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ __forceinline__ void PrefetchBox(const TensorMap& map, Pixel at, int channel) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(channel), "r"(at.column), "r"(at.row), "r"(at.image));
}

// Until the boxes that this thread stored have left shared memory.
__device__ __forceinline__ void AwaitStores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

template <bool kTransposed>
__device__ __forceinline__ void StoreFragments(uint32_t row, const uint32_t (&f)[4]) {
#define JAXDNN_STORE_MATRIX(modifier)                         \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier       \
               ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), \
               "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3])     \
               : "memory")
  if constexpr (kTransposed) {
    JAXDNN_STORE_MATRIX(".trans");
  } else {
    JAXDNN_STORE_MATRIX("");
  }
#undef JAXDNN_STORE_MATRIX
}

}  // namespace jaxdnn::cuda
