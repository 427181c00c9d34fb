// A convolution of few positions, with a frozen batch norm, a residual and an activation.
//
// Such a layer is all latency. So its weights are read as they are stored, in float32 too, straight
// into registers, and each sum is shared out over the warps of a block and the blocks of a cluster.
//
//   y = activation((conv(x, w) - mean) * scale / sqrt(var + eps) + bias + residual)

#include "common/conv.h"
#include "cuda/intrinsics.cuh"
#include "cuda/targets.h"
#include "cuda/tensor_cores.cuh"

namespace jaxdnn::cuda {
namespace {

// A warp's tile has as many positions and outputs, and a step as many terms.
constexpr int kSide = 32;
constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kMostTiles = 4;      // In a block.
constexpr int kMostBlocks = 4;     // In a cluster.
constexpr int kPitch = kSide + 4;  // Keeps a tile's rows out of each other's banks.
constexpr int kTileFloats = kSide * kPitch;

template <typename T, typename W>
struct Problem {
  const T *x, *residual;
  const W* w;
  const float *mean, *var, *scale, *bias;
  T* y;
  float eps;
  Activation activation;
  Axis down, across;
  int positions, inputs, outputs;
  int vectors;  // Of eight terms, in a sum.
  int sharers;  // The warps of a block that share a tile.
  Divisor by_input_vectors, by_window, by_width, by_height;
};

// The order of the terms and of the outputs is free. So lane 4 * r + c takes eight neighbouring
// terms, of position r for x and of outputs 4 * r on for w, and ends with outputs 8 * c on. Lane
// 8 * c + r loads its part of w, so that neighbouring lanes read one cache line.
template <typename T, typename W>
__device__ __forceinline__ void Multiply(const Problem<T, W>& p, int top, int first_step,
                                         float* tile) {
  const int lane = threadIdx.x % 32, r = lane / 4, c = lane % 4;
  const int output = blockIdx.y * kSide + lane % 8 * 4;
  int images[4], rows[4], columns[4];
  Each<4>([&](int i) {
    int image = Min(top + 8 * i + r, p.positions - 1);
    columns[i] = p.across.Start(p.by_width.Peel(image));
    rows[i] = p.down.Start(p.by_height.Peel(image));
    images[i] = image * p.down.in;
  });

  float sums[2][4][4] = {};
#pragma unroll 1
  for (int step = first_step; 4 * step < p.vectors; step += p.sharers * gridDim.z) {
    const int vector = 4 * step + c, of_w = 4 * step + lane / 8;
    Pack<W, 4> ws[8] = {};
    if (of_w < p.vectors && output < p.outputs) {
      Each<8>([&](int j) { ws[j] = *Packs<4>(p.w + (8 * of_w + j) * p.outputs + output); });
    }
    int tap_row = vector;
    const int channel = 8 * p.by_input_vectors.Peel(tap_row),
              tap_column = p.by_window.Peel(tap_row);
    Pack<T, 8> xs[4] = {};
    Each<4>([&](int i) {
      const int row = rows[i] + tap_row * p.down.dilation;
      const int column = columns[i] + tap_column * p.across.dilation;
      if (vector >= p.vectors || !p.down.Contains(row) || !p.across.Contains(column)) return;
      xs[i] = *Packs<8>(p.x + ((images[i] + row) * p.across.in + column) * p.inputs + channel);
    });
    Each<2>([&](int half) {
      float terms[4][4];
      Each<4>([&](int j) { ws[4 * half + j].To(terms[j]); });
      Each<4>([&](int n) {
        const float column[] = {terms[0][n], terms[1][n], terms[2][n], terms[3][n]};
        auto b = Pack<T, 4>::From(column);
        Each<2>([&](int i) { b.parts[i] = __shfl_sync(~0u, b.parts[i], 8 * c + r); });
        Each<2>([&](int m) {
          const uint32_t *upper = xs[2 * m].parts + 2 * half,
                         *lower = xs[2 * m + 1].parts + 2 * half;
          MultiplyAdd<T>({upper[0], lower[0], upper[1], lower[1]}, b.parts, sums[m][n]);
        });
      });
    });
  }
  Each<8>([&](int i) {
    const auto& s = sums[i / 4];
    const float four[] = {s[0][i % 4], s[1][i % 4], s[2][i % 4], s[3][i % 4]};
    *Packs<4>(tile + (i / 2 * 8 + r) * kPitch + 8 * c + i % 2 * 4) = Pack<float, 4>::From(four);
  });
}

__device__ __forceinline__ void AddFour(const float* from, float* sums) {
  float terms[4];
  Load(from, terms);
  Each<4>([&](int i) { sums[i] += terms[i]; });
}

template <typename T, typename W>
__global__ void __launch_bounds__(kThreads, 2)
    ConvSmallKernel(const __grid_constant__ Problem<T, W> p) {
  float* const table = reinterpret_cast<float*>(SharedMemory());
  const int warp = threadIdx.x / 32, tiles = kWarps / p.sharers, top = blockIdx.x * tiles * kSide;
  // At the end, a thread has four outputs of one position in each tile.
  const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 4,
            output = blockIdx.y * kSide + column;
  const bool finishes = blockIdx.z == 0 && output < p.outputs;
  auto has = [&](int tile) {
    return finishes && tile < tiles && top + tile * kSide + row < p.positions;
  };
  auto at = [&](int tile) { return (top + tile * kSide + row) * p.outputs + output; };

  if (gridDim.z > 1) MarkStarted();
  float mean[4], var[4], scale[4], bias[4];
  Pack<T, 4> residuals[kMostTiles] = {};
  if (finishes) {
    LoadOr(p.mean, output, 0.f, mean), Load(p.var + output, var);
    LoadOr(p.scale, output, 1.f, scale), LoadOr(p.bias, output, 0.f, bias);
  }
  Each<kMostTiles>([&](int tile) {
    if (p.residual && has(tile)) residuals[tile] = *Packs<4>(p.residual + at(tile));
  });
  Multiply(p, top + warp / p.sharers * kSide, blockIdx.z * p.sharers + warp % p.sharers,
           table + warp * kTileFloats);
  __syncthreads();

  float z[4 * kMostTiles] = {};
  Each<kMostTiles>([&](int tile) {
    for (int i = 0; i < p.sharers && tile < tiles; ++i) {
      AddFour(table + (tile * p.sharers + i) * kTileFloats + row * kPitch + column, z + 4 * tile);
    }
  });
  if (gridDim.z > 1) {  // Each block then has one tile.
    float* gathered = table + kWarps * kTileFloats + 4 * threadIdx.x;
    const float own[] = {z[0], z[1], z[2], z[3]};
    AwaitStarted();
    if (blockIdx.z > 0) Store(InBlock(gathered + (blockIdx.z - 1) * 4 * kThreads, 0), own);
    SyncCluster();
    for (int i = 1; i < gridDim.z && finishes; ++i) AddFour(gathered + (i - 1) * 4 * kThreads, z);
  }
  if (!finishes) return;

  Each<4>([&](int i) { scale[i] *= InverseRoot(var[i] + p.eps); });
  Each<kMostTiles>([&](int tile) {
    float residual[4], *four = z + 4 * tile;
    residuals[tile].To(residual);
    Each<4>([&](int i) { four[i] = fma(four[i] - mean[i], scale[i], bias[i]) + residual[i]; });
  });
  p.activation.Apply(z);
  Each<kMostTiles>([&](int tile) {
    const float four[] = {z[4 * tile], z[4 * tile + 1], z[4 * tile + 2], z[4 * tile + 3]};
    if (has(tile)) Store(p.y + at(tile), four);
  });
}

template <typename T, typename W>
void Run(const Call& call, int64_t group) {
  const Buffer &x = call.Get("x", 5), &w = call.Get("w", 5), &y = call.Get("y", 5);
  const Window window(call, x.shape, y.shape, w.shape);
  const int64_t inputs = x.shape[4], outputs = y.shape[4];
  Require(y.type == x.type && w.shape[3] == inputs && w.shape[4] == outputs && window.d.in == 1 &&
              window.d.out == 1 && window.d.window == 1 && window.d.low == 0,
          "x, w and y do not fit together, or have three spatial axes");
  Require(inputs % 8 == 0 && outputs % 8 == 0 && call.Aligned(),
          "it takes aligned buffers, with rows of a multiple of 16 bytes");
  Require(Min(x.size(), Min(w.size(), y.size())) > 0 &&
              Max(x.size(), Max(w.size(), y.size())) < 1 << 30 && outputs < 1 << 20,
          "an array is empty, or too large");
  Require(call.Has("var"), "var is missing");
  auto per_output = [&](std::string_view name) {
    return static_cast<float*>(call.Has(name) ? call.Get(name, DType::kF32, {outputs}).group(group)
                                              : nullptr);
  };
  Problem<T, W> p;
  p.x = static_cast<T*>(x.group(group)), p.w = static_cast<W*>(w.group(group));
  p.y = static_cast<T*>(y.group(group));
  p.residual = static_cast<T*>(
      call.Has("residual") ? call.Get("residual", y.type, y.shape).group(group) : nullptr);
  p.mean = per_output("mean"), p.var = per_output("var");
  p.scale = per_output("scale"), p.bias = per_output("bias");
  p.eps = call.Real("eps"), p.activation = Activation(call);
  p.down = window.h, p.across = window.w;
  p.positions = y.size() / outputs, p.inputs = inputs, p.outputs = outputs;
  p.vectors = w.size() / outputs / 8;
  p.by_input_vectors = Divisor(inputs / 8), p.by_window = Divisor(window.w.window);
  p.by_width = Divisor(window.w.out), p.by_height = Divisor(window.h.out);

  // A sum is shared out further for as long as all warps are resident together.
  const Device& device = CurrentDevice();
  const int down = CeilDiv(p.positions, kSide), across = CeilDiv(p.outputs, kSide);
  const int most =
      Min(CeilDiv(p.vectors, 4), kWarps * Min(device.features.cluster_blocks, kMostBlocks));
  const int resident = 2 * kWarps * device.multiprocessors;
  int shares = kWarps / kMostTiles;
  while (2 * shares <= most && int64_t{2} * shares * down * across <= resident) {
    shares *= 2;
  }
  p.sharers = Min(shares, kWarps);
  const int cluster = shares / p.sharers;
  const int floats = kWarps * kTileFloats + (cluster - 1) * 4 * kThreads;
  const dim3 blocks(CeilDiv(down, kWarps / p.sharers), across, cluster);
  Launch(call, ConvSmallKernel<T, W>,
         {blocks, kThreads, floats * int{sizeof(float)}, false, dim3(1, 1, cluster)}, p);
}

}  // namespace

void ConvSmall(const Call& call) {
  const DType type = call.Get("x").type, of_w = call.Get("w").type;
  DispatchFloat(type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (sizeof(T) != 2) {
      Fail("it takes bfloat16 or float16");
    } else {
      Require(of_w == type || of_w == DType::kF32, "w must have x's type, or be float32");
      for (int64_t group = 0; group < call.groups; ++group) {
        of_w == type ? Run<T, T>(call, group) : Run<T, float>(call, group);
      }
    }
  });
}

}  // namespace jaxdnn::cuda
