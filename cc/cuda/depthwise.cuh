// What the depthwise kernels share. A thread works on four channels and a strip of positions
// along the last spatial axis, so that each element that it loads serves several taps. The strip's
// positions lie `dilation` apart, which makes a dilated window as cheap as a dense one.

#pragma once

#include "common/conv.h"
#include "cuda/intrinsics.cuh"
#include "cuda/pack.cuh"

namespace jaxdnn::cuda {

constexpr int kQuad = 4;
constexpr int kDepthwiseThreads = 256;

// The window is taken kTaps at a time. 3, 5 and 7 are whole windows; 4 serves any other.
// A kStride of 0 stands for any stride and dilation, with a strip of one position.
template <int kTapCount, int kStrideOrZero>
struct Strip {
  static constexpr int kTaps = kTapCount, kStride = kStrideOrZero;
  static constexpr bool kWhole = kTaps != 4;
  static constexpr int kOutputs = kStride == 0 ? 1 : 8 / Max(kStride, 1);
  static constexpr int kInputs = (kOutputs - 1) * kStride + kTaps;

  // The distance between a strip's outputs, and the number of strips that cover `length`.
  static JAXDNN_SHARED int Spacing(const Axis& w) { return kStride == 1 ? w.dilation : 1; }
  static int64_t Count(const Axis& w, int64_t length) {
    return Spacing(w) * CeilDiv(length, int64_t{kOutputs} * Spacing(w));
  }
  static __device__ int First(const Axis& w, int strip) {
    if (kStride != 1) return strip * kOutputs;
    const int phase = w.by_dilation.Peel(strip);
    return strip * kOutputs * w.dilation + phase;
  }
};

// Loads N vectors that lie `spacing` positions apart, and zeros where a row has ended.
template <typename T, int V, int N>
__device__ __forceinline__ void LoadStrip(const T* row, int first, int spacing, int length,
                                          int channels, Pack<T, V> (&packs)[N]) {
  const T* at = row + int64_t{first} * channels;
  const int step = spacing * channels;
  Each<N>([&](int i) {
    packs[i] = {};
    if (unsigned(first + i * spacing) < length) packs[i] = *Packs<V>(at + int64_t{step} * i);
  });
}

// Calls f(Tag<T>, Strip) for the call's type and window.
template <typename F>
void DispatchDepthwise(const Call& call, const ConvProblem& p, F f) {
  Require(p.inputs == p.feature_groups && p.outputs == p.inputs && p.inputs % kQuad == 0,
          "it takes one group for each channel, and a multiple of four channels");
  const Axis& w = p.window.w;
  Require(call.Aligned() && w.low >= 0, "it takes aligned buffers, and no negative padding");
  Require(w.dilation * p.inputs < kLongestAxis / 16, "the dilation is too large");
  DispatchFloat(call.Get("x").type, [&](auto tag) {
    auto with_stride = [&](auto stride) {
      constexpr int kStride = decltype(stride)::value;
      if (w.window == 3) return f(tag, Strip<3, kStride>());
      if (w.window == 5) return f(tag, Strip<5, kStride>());
      if (w.window == 7) return f(tag, Strip<7, kStride>());
      f(tag, Strip<4, kStride>());
    };
    if constexpr (sizeof(typename decltype(tag)::Type) < 8) {
      if (w.stride == 1) return with_stride(Constant<1>());
      if (w.stride == 2 && w.dilation == 1) return with_stride(Constant<2>());
    }
    f(tag, Strip<4, 0>());
  });
}

// The kernels for common windows. They return false or 0 for a window that they do not take.
bool TryCells(const Call& call, const ConvProblem& p);
bool TryRolling(const Call& call, const ConvProblem& p, bool transposed);
// Returns the number of partial sums that it left in the workspace.
int TryRollingDw(const Call& call, const ConvProblem& p);

}  // namespace jaxdnn::cuda
