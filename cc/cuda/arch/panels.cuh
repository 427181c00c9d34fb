// A matrix in shared memory, as TMA writes it and as `wgmma` and `ldmatrix` read it.

#pragma once

#include "common/numeric.h"

namespace jaxdnn::cuda {

// Its columns are cut into panels of 1, 2, 4 or 8 vectors of 16 bytes. Within a panel's row, the
// vectors are swizzled by their address, so that any eight rows in turn meet each bank once.
//
// A place is an offset into shared memory. A matrix starts at a multiple of 1024.
template <int kVectors, int kRows>
struct Panels {
  static_assert(kRows % 8 == 0);
  static constexpr int kRowBytes = 16 * kVectors, kPanelBytes = kRows * kRowBytes;

  // The bytes from the start of a row to one of its vectors, before the swizzle.
  static __device__ __forceinline__ int Offset(unsigned vector) {
    return vector / kVectors * kPanelBytes + vector % kVectors * 16;
  }

  static __device__ __forceinline__ int Swizzled(int place) {
    return place ^ (place >> 3 & (kRowBytes - 16));
  }

  // Swizzled(row + Offset(vector)), in a form that lets a row's vectors share the swizzle.
  static __device__ __forceinline__ int At(int row, unsigned vector) {
    return (Swizzled(row) ^ vector % kVectors * 16) + vector / kVectors * kPanelBytes;
  }
};

}  // namespace jaxdnn::cuda
