#include "cuda/intrinsics.cuh"
#include "cuda/pack.cuh"
#include "cuda/partials.h"

namespace jaxdnn::cuda {
namespace {

constexpr int kInFlight = 8;

// A block has blockDim.x columns, and shares out the rows along y.
template <typename T>
__global__ void AddPartialsKernel(const Wide<T>* partials, int count, int size, T* result) {
  using A = Wide<T>;
  A* table = reinterpret_cast<A*>(SharedMemory());
  const int column = blockIdx.x * blockDim.x + threadIdx.x, lanes = blockDim.y;
  A sum[1] = {};
  for (int row = threadIdx.y; row < count && column < size; row += kInFlight * lanes) {
    A terms[kInFlight];
    Each<kInFlight>([&](int i) {
      const int64_t at = row + i * lanes;
      terms[i] = at < count ? partials[at * size + column] : 0;
    });
    Each<kInFlight>([&](int i) { sum[0] += terms[i]; });
  }
  table[threadIdx.y * blockDim.x + threadIdx.x] = sum[0];
  __syncthreads();
  if (threadIdx.y > 0 || column >= size) return;
  for (int lane = 1; lane < lanes; ++lane) sum[0] += table[lane * blockDim.x + threadIdx.x];
  Store(result + column, sum);
}

}  // namespace

void AddPartials(const Call& call, int count, const Buffer& result, int64_t group) {
  DispatchFloat(result.type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const int size = result.size(), lanes = Clamp(count / kInFlight, 1, 32);
    const int width = 32 * Max(16 / lanes, 1);
    const Grid grid = {dim3(CeilDiv(size, width)), dim3(width, lanes),
                       width * lanes * int{sizeof(Wide<T>)}};
    Launch(call, AddPartialsKernel<T>, grid, static_cast<Wide<T>*>(call.workspace), count, size,
           static_cast<T*>(result.group(group)));
  });
}

}  // namespace jaxdnn::cuda
