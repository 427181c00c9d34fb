// y (batch, columns, rows) from x (batch, rows, columns), through a tile in shared memory.

#include "common/numeric.h"
#include "cuda/intrinsics.cuh"
#include "cuda/pack.cuh"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace {

constexpr int kTileBits = 12, kThreadBits = 8;
constexpr int kEach = 1 << (kTileBits - kThreadBits);

// A tile is square, unless a side of the matrix is shorter than that.
struct Tiling {
  int64_t rows, columns;
  int row_bits, column_bits, pitch;
  Divisor across, down;
};

// Calls f(i, slow, fast) for a thread's places in a tile whose fast side has `bits` bits.
template <bool kSquare, typename F>
__device__ __forceinline__ void ForEachPlace(int bits, F f) {
  Each<kEach>([&](int i) {
    if (kSquare) return f(i, threadIdx.x / 64 + 4 * i, threadIdx.x % 64);
    const int number = (i << kThreadBits) + threadIdx.x;
    f(i, number >> bits, number & ((1 << bits) - 1));
  });
}

template <typename T, bool kSquare>
__global__ void __launch_bounds__(1 << kThreadBits, 4)
    TransposeKernel(const T* x, T* y, const __grid_constant__ Tiling t) {
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;
  Word* tile = reinterpret_cast<Word*>(SharedMemory());
  const int pitch = kSquare ? 65 : t.pitch;
  int sample = blockIdx.x;
  const int64_t left = int64_t{t.across.Peel(sample)} << t.column_bits;
  const int64_t top = int64_t{t.down.Peel(sample)} << t.row_bits;
  const int rows = Min<int64_t>(t.rows - top, 1 << kTileBits);
  const int columns = Min<int64_t>(t.columns - left, 1 << kTileBits);
  x += (sample * t.rows + top) * t.columns + left;
  y += (sample * t.columns + left) * t.rows + top;

  Word words[kEach];
  ForEachPlace<kSquare>(t.column_bits, [&](int i, int row, int column) {
    words[i] = row < rows && column < columns ? x[row * t.columns + column] : 0;
  });
  ForEachPlace<kSquare>(t.column_bits,
                        [&](int i, int row, int column) { tile[row * pitch + column] = words[i]; });
  __syncthreads();
  ForEachPlace<kSquare>(t.row_bits, [&](int, int column, int row) {
    if (row < rows && column < columns) y[column * t.rows + row] = tile[row * pitch + column];
  });
}

int BitsFor(int64_t size) { return size <= 1 ? 0 : 1 + BitsFor(CeilDiv(size, 2)); }

template <typename T>
void Run(const Call& call, const Buffer& x) {
  Tiling t = {x.shape[1], x.shape[2]};
  t.column_bits = Min(BitsFor(t.columns), Max(kTileBits / 2, kTileBits - BitsFor(t.rows)));
  t.row_bits = kTileBits - t.column_bits;
  const int64_t across = CeilDiv(t.columns, 1 << t.column_bits);
  const int64_t down = CeilDiv(t.rows, 1 << t.row_bits);
  const int64_t blocks = call.groups * x.shape[0] * across * down;
  Require(blocks <= INT32_MAX, "the array is too large");
  t.across = Divisor(across), t.down = Divisor(down);
  t.pitch = (1 << t.column_bits) + Max(32 >> t.row_bits, 1);  // Spreads a column over the banks.
  const int bytes = (t.pitch << t.row_bits) * Max<int>(sizeof(T), 4);
  Launch(call, t.row_bits == t.column_bits ? TransposeKernel<T, true> : TransposeKernel<T, false>,
         {dim3(blocks), 1 << kThreadBits, bytes}, static_cast<const T*>(x.data),
         call.Data<T>("y", x.type, {x.shape[0], t.columns, t.rows}), t);
}

}  // namespace

void Transpose(const Call& call) {
  const Buffer& x = call.Get("x", 3);
  DispatchFloat(x.type, [&](auto tag) {
    constexpr int kSize = sizeof(typename decltype(tag)::Type);
    kSize == 2   ? Run<uint16_t>(call, x)
    : kSize == 4 ? Run<uint32_t>(call, x)
                 : Run<uint64_t>(call, x);
  });
}

}  // namespace jaxdnn::cuda
