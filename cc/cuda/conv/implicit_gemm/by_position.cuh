// The factors of a product whose depth is the pixels of two patches, as a weight gradient's is.
//
// `ldmatrix` transposes 16-bit elements as it loads them. Wider ones are read one or two at a time.

#pragma once

#include "cuda/conv/implicit_gemm/pipeline.cuh"

namespace jaxdnn::cuda {

template <typename T, typename Left, typename Right, bool kIsWide = sizeof(T) == 4>
struct ByPosition {
  static constexpr int kDepth = 16;  // The positions of one product.

  // The one whose row this lane reads of the left factor.
  static __device__ __forceinline__ int OwnPosition() {
    return threadIdx.x / 16 % 2 * 8 + threadIdx.x % 8;
  }

  // Of the 16 rows from `top` on: the first that this lane reads, and those whose sums it has.
  static __device__ __forceinline__ unsigned ReadRow(int top) {
    return top + threadIdx.x / 8 % 2 * 8;
  }
  static __device__ __forceinline__ unsigned SummedRow(int top, unsigned half) {
    return top + (8 * half + threadIdx.x % 32 / 4);
  }

  struct Places {
    int only;

    __device__ __forceinline__ static Places Of(int patch, int first) {
      return {patch + Left::Place(first + OwnPosition())};
    }
  };

  static __device__ __forceinline__ void LoadLeft(Places places, int row, uint32_t (&a)[4]) {
    LoadFactor<T, Left::kByTma, true>(Left::Rows::Swizzled(places.only + row), a);
  }

  template <int kTiles>
  static __device__ __forceinline__ void LoadRight(int place, int first_tile,
                                                   uint32_t (&b)[kTiles][2]) {
    const unsigned lane = threadIdx.x % 32;
    auto columns = [&](int tile, int next) {
      const int vector = first_tile + (lane < 16 ? tile : next);
      return place + Right::Rows::At(lane % 16 * Right::Rows::kRowBytes, vector);
    };
    LoadRightFactors<T, Right::kByTma, true>(columns, b);
  }
};

template <typename T, typename Left, typename Right>
struct ByPosition<T, Left, Right, true> {
  static constexpr int kDepth = 8;
  // A lane has two positions. They lie so far apart that a quad's four meet no bank twice.
  static constexpr int kApart = Clamp(128 / Left::Rows::kRowBytes, 1, 4);

  static __device__ __forceinline__ int OwnPosition(int which) {
    const unsigned lane = threadIdx.x % 4;
    return lane % kApart + lane / kApart * 2 * kApart + which * kApart;
  }

  // Callers take these rows' quotients and remainders, which CUDA 13's optimiser gets wrong when it
  // can see twice a lane's number plus a constant (docs/internals.md).
  static __device__ __forceinline__ unsigned ReadRow(int top) { return SummedRow(top, 0); }
  static __device__ __forceinline__ unsigned SummedRow(int top, unsigned half) {
    return Opaque(top + threadIdx.x % 32 / 4 * 2 + half);
  }

  struct Places {
    int of[2];

    __device__ __forceinline__ static Places Of(int patch, int first) {
      return {patch + Left::Place(first + OwnPosition(0)),
              patch + Left::Place(first + OwnPosition(1))};
    }
  };

  static __device__ __forceinline__ void LoadLeft(Places places, int row, uint32_t (&a)[4]) {
    Each<2>([&](int which) {
      const char* from = SharedMemory() + Left::Rows::Swizzled(places.of[which] + row);
      const auto pair = *reinterpret_cast<const Pack<uint32_t, 2>*>(from);
      Each<2>([&](int half) { a[2 * which + half] = pair.parts[half]; });
    });
    if constexpr (!Left::kByTma) Each<4>([&](int i) { RoundToTf32(a[i]); });
  }

  template <int kTiles>
  static __device__ __forceinline__ void LoadRight(int place, int first_tile,
                                                   uint32_t (&b)[kTiles][2]) {
    const unsigned column = threadIdx.x % 32 / 4;
    Each<2 * kTiles>([&](int i) {
      const int row = OwnPosition(i % 2) * Right::Rows::kRowBytes + column % 4 * sizeof(T);
      const int own = Right::Rows::At(row, 2 * (first_tile + i / 2) + column / 4);
      b[i / 2][i % 2] = *reinterpret_cast<const uint32_t*>(SharedMemory() + place + own);
      if constexpr (!Right::kByTma) RoundToTf32(b[i / 2][i % 2]);
    });
  }
};

}  // namespace jaxdnn::cuda
