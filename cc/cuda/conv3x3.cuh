// What the passes of a 3x3 convolution on Hopper share.
//
// A tile is a column of an image, eight pixels wide. It is loaded once, with a rim of one pixel,
// and each tap reads it from another start. The 64 rows of a product are channels and its columns
// are pixels, which keeps the tensor cores busy where a layer has as few as 64 channels.

#pragma once

#include "common/conv.h"
#include "cuda/warpgroup_sums.cuh"

namespace jaxdnn::cuda::hopper {

constexpr int kTileWidth = 8;
constexpr int kRimmedWidth = kTileWidth + 2;
constexpr int kRimmedPitch = kRimmedWidth * kRowBytes;

// The room for a tile with its rim. What follows it is aligned as a panel.
__host__ __device__ constexpr int RimmedBytes(int height) {
  return ((height + 2) * kRimmedPitch + 1023) / 1024 * 1024;
}

struct Tiling {
  int height, count;
  Divisor across, down;

  Tiling(const Shape& images, int tile_height) : height(tile_height) {
    const int64_t columns = CeilDiv(images[3], kTileWidth), rows = CeilDiv(images[2], height);
    Require(images[0] * rows * columns < 1 << 30, "the array is too large");
    count = images[0] * rows * columns, across = Divisor(columns), down = Divisor(rows);
  }

  // A tile's corner, moved up and to the left. A tile past the last lies outside the array.
  __device__ Pixel Corner(int tile, int2 low = {}) const {
    const int column = across.Peel(tile), row = down.Peel(tile);
    return {tile, row * height - low.y, column * kTileWidth - low.x};
  }
};

// Calls f(Tag<T>, problem) for each group, once the call is known to suit these kernels.
template <typename F>
void ForEach3x3(const Call& call, ConvPass pass, F f) {
  for (int64_t group = 0; group < call.groups; ++group) {
    const ConvProblem p(call, pass, group);
    const Axis &d = p.window.d, &h = p.window.h, &w = p.window.w;
    auto fits = [](const Axis& a) { return a.window == 3 && a.stride == 1 && a.dilation == 1; };
    Require(fits(h) && fits(w) && d.in == 1 && d.out == 1 && d.window == 1 && d.low == 0 &&
                p.feature_groups == 1 && !p.residual,
            "it takes a dense 3x3 window with a stride of 1, and no residual");
    Require(p.inputs % 8 == 0 && p.outputs % 8 == 0 && call.Aligned(),
            "it takes aligned buffers, with rows of a multiple of 16 bytes");
    Require(call.Get("x").size() > 0 && call.Get("y").size() > 0 && p.inputs * p.outputs < 1 << 26,
            "an array is empty, or w is too large");
    Require(CurrentDevice().features.wgmma, "it needs a Hopper card, and a build for it");
    DispatchFloat(call.Get("x").type, [&](auto tag) {
      if constexpr (sizeof(typename decltype(tag)::Type) != 2) {
        Fail("it takes bfloat16 or float16");
      } else {
        f(tag, p, group);
      }
    });
  }
}

}  // namespace jaxdnn::cuda::hopper
