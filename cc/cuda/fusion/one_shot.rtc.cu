// An epilogue without sums, as a kernel of its own. A thread takes kAtOnce vectors of x, and ends.

#include "variant.cuh"

namespace jaxdnn::cuda {

__global__ void __launch_bounds__(kThreads) OneShotKernel(const __grid_constant__ Parameters p) {
  const int64_t start = int64_t{blockIdx.x} * (kThreads * kAtOnce * V);
  auto offset = [](int k) -> int { return (k * kThreads + threadIdx.x) * V; };
  Pack<T, V> xs[kAtOnce];
  Epilogue::Inputs<V> inputs[kAtOnce];
  // A result may take the place of x, so the compiler would not move these loads up by itself.
  Each<kAtOnce>([&](int k) {
    if (start + offset(k) >= p.size) return;
    xs[k] = *Packs<V>(p.x + start + offset(k));
    inputs[k] = p.epilogue.Fetch<V>(start + offset(k));
  });
  const int first_channel = Epilogue::kByChannel ? start % p.channels.value : 0;
  Each<kAtOnce>([&](int k) {
    if (start + offset(k) >= p.size) return;
    int row = first_channel + offset(k);
    const auto channels = p.epilogue.LoadChannels<V>(p.channels.Peel(row));
    A z[V];
    xs[k].To(z);
    p.epilogue.Write(start + offset(k), Epilogue::Apply(z, inputs[k], channels));
  });
}

}  // namespace jaxdnn::cuda
