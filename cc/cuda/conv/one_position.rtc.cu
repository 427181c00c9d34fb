// Any pass of a convolution of one position: a small product of two matrices, and its epilogue.
//
// Such a layer is all latency, and its widths are often odd. So each element is read as it is
// stored, straight into a fragment. A block has one tile, and its warps share out the depth.

#include "cuda/arch/intrinsics.cuh"
#include "cuda/arch/mma.cuh"
#include "variant.cuh"

namespace jaxdnn::cuda {

constexpr int kThreads = 32 * kWarps;
static_assert(kSide == 16 && kThreads == kSide * kSide);

// What a lane has of a factor in one step: four neighbouring terms of two lines. Both factors take
// the same terms, so their order within the step does not matter.
struct Terms {
  T values[2][4] = {};

  // A line past the last one repeats it, and gives sums that nobody writes.
  __device__ __forceinline__ void Fetch(const T* matrix, const Factor& factor, int line, int term,
                                        int depth) {
    Each<2>([&](int half) {
      const T* own = matrix + Min(line + 8 * half, factor.lines - 1) * factor.line_step;
      Each<4>([&](int i) {
        if (term + i < depth) values[half][i] = own[(term + i) * factor.term_step];
      });
    });
  }

  __device__ __forceinline__ Pack<T, 4> OfLine(int half) const {
    Pack<T, 4> pack;
    Each<2>([&](int i) {
      const uint32_t first = BitCast<unsigned short>(values[half][2 * i]);
      pack.parts[i] = first | uint32_t{BitCast<unsigned short>(values[half][2 * i + 1])} << 16;
    });
    return pack;
  }
};

__device__ __forceinline__ void Multiply(const Parameters& p, int top, int left, float* tile) {
  const int warp = threadIdx.x / 32, r = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
  float sums[2][4] = {};
#pragma unroll 1
  for (int first = warp * kSide; first < p.depth; first += kStepsAtOnce * kWarps * kSide) {
    Terms a[kStepsAtOnce], b[kStepsAtOnce];
    Each<kStepsAtOnce>([&](int step) {
      const int term = first + step * kWarps * kSide + 4 * c;
      a[step].Fetch(p.a, p.rows, top + r, term, p.depth);
      b[step].Fetch(p.b, p.columns, left + r, term, p.depth);
    });
    Each<kStepsAtOnce>([&](int step) {
      const auto upper = a[step].OfLine(0), lower = a[step].OfLine(1);
      Each<2>([&](int n) {
        MultiplyAdd<T>({upper.parts[0], lower.parts[0], upper.parts[1], lower.parts[1]},
                       b[step].OfLine(n).parts, sums[n]);
      });
    });
  }
  Each<8>([&](int i) {
    tile[(r + i % 4 / 2 * 8) * kSide + i / 4 * 8 + 2 * c + i % 2] = sums[i / 4][i % 4];
  });
}

__global__ void __launch_bounds__(kThreads, Max(5 - kStepsAtOnce, 2))
    OnePositionKernel(const __grid_constant__ Parameters p) {
  float* const tiles = reinterpret_cast<float*>(SharedMemory());
  int down = blockIdx.x;
  const int left = p.tiles_across.Peel(down) * kSide, top = down * kSide;
  // At the end, a thread has one element of the tile.
  const int row = top + threadIdx.x / kSide, column = left + threadIdx.x % kSide;
  const bool exists = row < p.rows.lines && column < p.columns.lines;
  const int at = exists ? row * p.columns.lines + column : 0;
  const auto channels = p.epilogue.LoadChannels<1>(exists ? column : 0);
  const auto inputs = p.epilogue.Fetch<1>(at);

  Multiply(p, top, left, tiles + threadIdx.x / 32 * kThreads);
  __syncthreads();
  float z[1] = {};
  Each<kWarps>([&](int warp) { z[0] += tiles[warp * kThreads + threadIdx.x]; });
  if (exists) p.epilogue.Write(at, Epilogue::Apply(z, inputs, channels));
}

}  // namespace jaxdnn::cuda
