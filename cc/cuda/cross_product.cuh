// The product x.T @ z of two tall bfloat16 arrays in float, and in a last row z's column sums.
//
// z is `dy` where the bits of `mask` are set, and may be written to `dz`: so the weight gradient of
// a 1x1 convolution also undoes its ReLU. Without dy, x and z are both x - shift. Each block has a
// tile of the product and a share of the rows, and leaves a partial sum.

#pragma once

#include "cuda/pack.cuh"

namespace jaxdnn::cuda {

constexpr int kCrossTileSide = 128;

struct CrossProblem {
  using T = __nv_bfloat16;

  struct Side {
    const T* data;
    int columns;
  };

  Side x, z;
  const T* shift;
  const uint8_t* mask;
  T* dz;
  float* partials;
  int64_t rows;

  __device__ float* Partial(int row, int column) const {
    return partials + (int64_t{blockIdx.z} * (x.columns + 1) + row) * z.columns + column;
  }
};

using CrossPack = Pack<CrossProblem::T, 8>;

__device__ __forceinline__ CrossPack Minus(CrossPack pack, const CrossPack& shift) {
  Each<CrossPack::kParts>([&](int i) {
    pack.parts[i] = BitCast<uint32_t>(
        __hsub2(BitCast<__nv_bfloat162>(pack.parts[i]), BitCast<__nv_bfloat162>(shift.parts[i])));
  });
  return pack;
}

// `blocks` counts the tiles of x and of z, and the shares of the rows.
void CrossProductOnHopper(const Call& call, const CrossProblem& p, dim3 blocks);

}  // namespace jaxdnn::cuda
