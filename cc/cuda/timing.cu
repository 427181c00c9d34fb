#include "cuda/intrinsics.cuh"
#include "cuda/pack.cuh"
#include "cuda/timing.h"

namespace jaxdnn::cuda {
namespace {

template <typename T>
__global__ void NoiseKernel(T* data, int64_t size) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x) {
    uint32_t hash = i * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    data[i] = T((hash >> 8) * 0x1p-24f - 0.5f);
  }
}

__global__ void DelayKernel(int64_t cycles) {
  for (const int64_t start = clock64(); clock64() - start < cycles;) {
  }
}

struct Event {
  cudaEvent_t event;
  Event() { JAXDNN_CUDA(cudaEventCreate, &event); }
  ~Event() { cudaEventDestroy(event); }
};

}  // namespace

void FillWithNoise(const Call& call, const Buffer& buffer) {
  DispatchFloat(buffer.type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    Launch(call, NoiseKernel<T>, {1024, 256}, static_cast<T*>(buffer.data), buffer.size());
  });
}

float Microseconds(const Call& call, float rival, const std::function<void()>& enqueue) {
  const Event start, stop;
  auto measure = [&](int runs) {
    // The host gets ahead during the delay, so that its own time is left out.
    Launch(call, DelayKernel, {1, 1}, int64_t{100'000} * runs);
    JAXDNN_CUDA(cudaEventRecord, start.event, StreamOf(call));
    for (int i = 0; i < runs; ++i) enqueue();
    JAXDNN_CUDA(cudaEventRecord, stop.event, StreamOf(call));
    JAXDNN_CUDA(cudaEventSynchronize, stop.event);
    float milliseconds;
    JAXDNN_CUDA(cudaEventElapsedTime, &milliseconds, start.event, stop.event);
    return 1e3f * milliseconds / runs;
  };
  enqueue();  // The first launch loads the kernel.
  const float once = measure(1);
  if (once > 1.3f * rival + 10 || once > 10'000) return once;
  const int runs = once > 500 ? 1 : 4;
  return Min(measure(runs), measure(runs));
}

}  // namespace jaxdnn::cuda
