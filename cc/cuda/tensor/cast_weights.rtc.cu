// Rounds several float32 arrays to T. Laid end to end, their vectors of V elements are the channels
// of an array in sections, and each thread takes one.

#include "variant.cuh"

namespace jaxdnn::cuda {

__global__ void __launch_bounds__(kThreads)
    CastWeightsKernel(const __grid_constant__ Parameters p) {
  const int vector = blockIdx.x * kThreads + threadIdx.x;
  const auto [number, start, width] = p.weights.Find(vector);
  if (vector - start >= width) return;
  const Weight& own = p.weights.of[number];
  float values[V];
  Load(own.wide + (vector - start) * V, values);
  Store(own.to + (vector - start) * V, values);
}

}  // namespace jaxdnn::cuda
