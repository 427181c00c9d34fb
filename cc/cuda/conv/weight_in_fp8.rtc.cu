// Scales each of a weight's columns to FP8's range, and stores it as (taps, columns, depth).
//
// A column is a channel of the pass's result. A block takes kColumns of them, and a thread V
// neighbours along the depth at a time. w is (taps, depth, columns), or with kDepthLast as the
// result.

#include "cuda/arch/intrinsics.cuh"
#include "variant.cuh"

namespace jaxdnn::cuda {

constexpr int V = 16;
constexpr float kLargestFloat = 3.4028235e38f;

__global__ void __launch_bounds__(kThreads)
    WeightInFp8Kernel(const __grid_constant__ Parameters p) {
  const int column = blockIdx.x * kColumns + threadIdx.x % kColumns, depth = V * p.vectors.value;
  // Calls f(values, their place in the result).
  auto each_vector = [&](auto f) {
    for (int i = threadIdx.x / kColumns; i < p.taps * p.vectors.value; i += kThreads / kColumns) {
      int tap = i;
      const int first = V * p.vectors.Peel(tap), place = (tap * p.columns + column) * depth + first;
      float values[V];
      if constexpr (kDepthLast) {
        Load(p.w + place, values);
      } else {
        Each<V>([&](int k) { values[k] = float(p.w[(V * i + k) * p.columns + column]); });
      }
      f(values, place);
    }
  };

  float bound = p.least_bound;
  each_vector([&](const float (&values)[V], int) {
    Each<V>([&](int k) {
      bound = fabsf(values[k]) <= kLargestFloat ? fmaxf(bound, fabsf(values[k])) : bound;
    });
  });
  for (int gap = kColumns; gap < 32; gap *= 2)
    bound = fmaxf(bound, __shfl_xor_sync(~0u, bound, gap));
  float* of_warps = reinterpret_cast<float*>(SharedMemory()) + threadIdx.x % kColumns;
  if (threadIdx.x % 32 < kColumns) of_warps[threadIdx.x / 32 * kColumns] = bound;
  __syncthreads();
  Each<kThreads / 32>([&](int warp) { bound = fmaxf(bound, of_warps[warp * kColumns]); });

  const float scale = bound / p.largest, gain = 1 / scale;
  if (threadIdx.x < kColumns) p.scales[column] = scale * *p.source_scale;
  each_vector([&](float (&values)[V], int place) {
    Each<V>([&](int k) { values[k] *= gain; });
    Pack<uint8_t, V> bytes;
    Each<V / 4>([&](int k) { bytes.parts[k] = FourInFp8(values + 4 * k); });
    Store(p.bytes + place, bytes);
  });
}

}  // namespace jaxdnn::cuda
