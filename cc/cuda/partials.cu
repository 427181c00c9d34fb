#include "cuda/intrinsics.cuh"
#include "cuda/pack.cuh"
#include "cuda/partials.h"

namespace jaxdnn::cuda {
namespace {

constexpr int kInFlight = 8;

// A block has 32 columns, and its warps share out the rows.
template <typename T>
__global__ void AddPartialsKernel(const Wide<T>* partials, int count, int size, T* result) {
  using A = Wide<T>;
  A* table = reinterpret_cast<A*>(SharedMemory());
  const int column = blockIdx.x * 32 + threadIdx.x % 32, warps = blockDim.x / 32;
  A sum[1] = {};
  for (int row = threadIdx.x / 32; row < count && column < size; row += kInFlight * warps) {
    A terms[kInFlight];
    Each<kInFlight>([&](int i) {
      const int64_t at = row + i * warps;
      terms[i] = at < count ? partials[at * size + column] : 0;
    });
    Each<kInFlight>([&](int i) { sum[0] += terms[i]; });
  }
  table[threadIdx.x] = sum[0];
  __syncthreads();
  if (threadIdx.x >= 32 || column >= size) return;
  for (int warp = 1; warp < warps; ++warp) sum[0] += table[warp * 32 + threadIdx.x];
  Store(result + column, sum);
}

}  // namespace

void AddPartials(const Call& call, int count, const Buffer& result, int64_t group) {
  DispatchFloat(result.type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const int size = result.size(), threads = 32 * Clamp(count / kInFlight, 1, 32);
    const Grid grid = {dim3(CeilDiv(size, 32)), dim3(threads), threads * int{sizeof(Wide<T>)}};
    Launch(call, AddPartialsKernel<T>, grid, static_cast<Wide<T>*>(call.workspace), count, size,
           static_cast<T*>(result.group(group)));
  });
}

}  // namespace jaxdnn::cuda
