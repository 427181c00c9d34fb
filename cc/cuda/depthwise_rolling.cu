// Depthwise convolution with a square 2-d window of 3, 5 or 7 at stride 1: all three passes.
//
// A thread rolls down the image with a few channels of four columns. The whole window and the
// unfinished rows stay in registers, so each row is loaded and converted once.

#include "cuda/depthwise.cuh"

namespace jaxdnn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = 4;

template <int kSide>
constexpr int kChannels = kSide == 3 ? 4 : 2;
template <int kSide>
constexpr int kBlocksPerMultiprocessor = kSide == 7 ? 2 : 3;

// Along one axis, result r reads the sources r - low + tap * dilation. A thread has `length`
// results, which lie `dilation` apart.
struct Line {
  int sources, results, low, dilation, length;
  Divisor by_dilation, pieces;

  Line(const Axis& axis, bool transposed)
      : sources(transposed ? axis.out : axis.in),
        results(transposed ? axis.in : axis.out),
        low(transposed ? (axis.window - 1) * axis.dilation - axis.low : axis.low),
        dilation(axis.dilation),
        by_dilation(axis.by_dilation) {}

  void Cut(int piece) {
    length = piece, pieces = Divisor(dilation * CeilDiv(results, int64_t{piece} * dilation));
  }

  // Peels a piece off a thread's number, and returns its first result.
  __device__ int First(int& number) const {
    int piece = pieces.Peel(number);
    const int phase = by_dilation.Peel(piece);
    return piece * length * dilation + phase;
  }
};

// A block has a slab of channels, and lanes that each take a column of one image at a time.
struct Rolls {
  Line down, across;
  Divisor slab;
  int lanes, count, channels;
  Grid grid;
  int rows_ahead;  // Of the prefetch.
};

// Blocks that split a sector between them would each write a part of it, which is slow.
int64_t SlabOfWholeSectors(int64_t vectors, int64_t sector) {
  auto busy = [&](int64_t slab) {
    return 1.0 * vectors * (kThreads / slab) / CeilDiv(vectors, slab);
  };
  int64_t best = Min<int64_t>(vectors, 32);
  for (int64_t slab = best / sector * sector; slab >= 3 * sector; slab -= sector) {
    if (busy(slab) > busy(best)) best = slab;
  }
  return best;
}

// For the weight gradient, `room` is the most blocks that may share a slab. Otherwise it is 0.
template <int kSide>
Rolls PlanRolls(const ConvProblem& p, bool transposed, int64_t room) {
  const bool writes = room == 0;
  Rolls rolls = {{p.window.h, transposed}, {p.window.w, transposed}};
  const int64_t vectors = p.inputs / kChannels<kSide>;
  // A block of whole pixels reads one stretch of memory, which is worth some idle threads.
  const int64_t slab = kSide == 3 && vectors > 32 && vectors <= kThreads / 3 ? vectors
                       : writes ? SlabOfWholeSectors(vectors, 16 / kChannels<kSide>)
                                : PartSize(vectors, 32);
  const int64_t slabs = CeilDiv(vectors, slab), lanes = kThreads / slab;
  const int64_t resident = CurrentDevice().multiprocessors * kBlocksPerMultiprocessor<kSide>;
  rolls.across.Cut(kColumns);
  auto count = [&] { return p.batch * rolls.across.pieces.value * rolls.down.pieces.value; };
  auto loads = [&] { return CeilDiv(count(), lanes); };  // A block takes one or more in turn.
  auto blocks = [&] { return slabs * (writes ? loads() : PartSize(loads(), room)); };
  // Short rolls fill the GPU, but each spends rows on getting started.
  const int rows = CeilDiv(rolls.down.results, rolls.down.dilation);
  int64_t least = INT64_MAX, best = 1;
  for (int cuts = 1; cuts <= Min(rows, 32); ++cuts) {
    rolls.down.Cut(CeilDiv(rows, cuts));
    const int64_t turns = writes ? Max(blocks() + resident * 3 / 4, resident)
                                 : CeilDiv(blocks(), resident) * CeilDiv(slabs * loads(), blocks());
    if (const int64_t cost = turns * (rolls.down.length + kSide + 3); cost < least) {
      least = cost, best = rolls.down.length;
    }
  }
  rolls.down.Cut(best);
  Require(count() * slabs < kLongestAxis, "the problem is too large");
  rolls.slab = Divisor(slab), rolls.lanes = lanes, rolls.count = count(), rolls.channels = p.inputs;
  rolls.rows_ahead = kSide > 3 ? 5 : writes ? 2 : 3;
  rolls.grid = {dim3(blocks()), kThreads};
  return rolls;
}

// Reads the rows of a roll, N columns each, one row ahead of their use.
template <typename T, int V, int N>
class RowStream {
 public:
  __device__ RowStream(const T* image, const Rolls& rolls, int height, int width, int top, int left,
                       int rows)
      : rows_ahead_(rolls.rows_ahead),
        height_(height),
        row_(top),
        row_step_(rolls.down.dilation),
        left_(rows),
        step_(rolls.across.dilation * rolls.channels),
        pitch_(int64_t{width} * rolls.channels * rolls.down.dilation),
        at_(image + (int64_t{top} * width + left) * rolls.channels) {
    Each<N>([&](int i) { columns_ |= (unsigned(left + i * rolls.across.dilation) < width) << i; });
    // Neighbouring threads share a sector, so between them they prefetch the middle columns.
    const int own = (N - kColumns) / 2 + threadIdx.x % kColumns;
    prefetch_ = columns_ >> own & 1 ? own * step_ : -1;
    Fetch();
  }

  __device__ __forceinline__ void Next(Wide<T> (&values)[N][V]) {
    Each<N>([&](int i) { packs_[i].To(values[i]); });
    Fetch();
  }

 private:
  __device__ __forceinline__ void Fetch() {
    const uint32_t wanted = left_ > 0 && unsigned(row_) < height_ ? columns_ : 0;
    Each<N>([&](int i) {
      packs_[i] = {};
      if (wanted >> i & 1) packs_[i] = *Packs<V>(at_ + int64_t{step_} * i);
    });
    if (prefetch_ >= 0 && left_ > rows_ahead_ &&
        unsigned(row_ + rows_ahead_ * row_step_) < height_) {
      PrefetchToL2(at_ + rows_ahead_ * pitch_ + prefetch_);
    }
    at_ += pitch_, row_ += row_step_, --left_;
  }

  int rows_ahead_, height_, row_, row_step_, left_, step_, prefetch_;
  uint32_t columns_ = 0;
  int64_t pitch_;
  const T* at_;
  Pack<T, V> packs_[N];
};

// A thread's channels, and its first roll.
struct Place {
  int channel, lane, roll, blocks;  // `blocks` share each slab.

  __device__ Place(const Rolls& rolls, int vector) : lane(threadIdx.x) {
    const int slabs = CeilDiv(rolls.channels, rolls.slab.value * vector);
    channel = (blockIdx.x % slabs * rolls.slab.value + rolls.slab.Peel(lane)) * vector;
    const bool active = channel < rolls.channels && lane < rolls.lanes;
    roll = active ? blockIdx.x / slabs * rolls.lanes + lane : rolls.count;
    blocks = gridDim.x / slabs;
  }
};

struct Roll {
  int left, top, rows;
  int64_t image;

  __device__ Roll(const Rolls& rolls, int number) {
    const Line& down = rolls.down;
    left = rolls.across.First(number), top = down.First(number), image = number;
    rows =
        Min(down.length, down.by_dilation.Divide(Max(down.results - top, 0) + down.dilation - 1));
  }

  template <int V, int kSide, typename T>
  __device__ RowStream<T, V, kColumns + kSide - 1> Sources(const Rolls& rolls,
                                                           const T* array) const {
    const Line &down = rolls.down, &across = rolls.across;
    return {array + image * down.sources * across.sources * rolls.channels,
            rolls,
            down.sources,
            across.sources,
            top - down.low,
            left - across.low,
            rows + kSide - 1};
  }
};

// kBare promises that there is no residual and no activation.
template <typename T, int kSide, bool kBare>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<kSide>)
    DepthwiseRollingKernel(const __grid_constant__ ConvProblem p,
                           const __grid_constant__ Rolls rolls, bool transposed) {
  constexpr int V = kChannels<kSide>;
  const Place place(rolls, V);
  if (place.roll >= rolls.count) return;
  const Roll roll(rolls, place.roll);
  const Line &down = rolls.down, &across = rolls.across;
  auto sources =
      roll.Sources<V, kSide>(rolls, static_cast<const T*>(transposed ? p.y : p.x) + place.channel);

  float weights[kSide * kSide][V], bias[V];
  const int tap_step = transposed ? -rolls.channels : rolls.channels;
  const T* weight = static_cast<const T*>(p.w) + place.channel +
                    (transposed ? (kSide * kSide - 1) * rolls.channels : 0);
  Each<kSide * kSide>([&](int k) { Load(weight + int64_t{tap_step} * k, weights[k]); });
  if (p.gain) {  // The weights are in float32 by now, so scaling them loses nothing.
    float gain[V];
    Load(static_cast<const float*>(p.gain) + place.channel, gain);
    Each<kSide * kSide * V>([&](int i) { weights[i / V][i % V] *= gain[i % V]; });
  }
#ifdef __CUDA_ARCH__
  // Or the compiler keeps them packed, and converts them again for each row.
  Each<(kBare ? kSide * kSide * V : 0)>([&](int i) {
    asm volatile("" : "+f"(weights[i / V][i % V]));
  });
#endif
  LoadOr<float>(static_cast<const float*>(p.bias), place.channel, 0, bias);

  int64_t at =
      ((roll.image * down.results + roll.top) * across.results + roll.left) * rolls.channels +
      place.channel;
  const int64_t pitch = int64_t{across.results} * rolls.channels * down.dilation;
  const int step = across.dilation * rolls.channels;
  T* result = static_cast<T*>(transposed ? p.x : p.y) + at;
  const int columns =
      across.by_dilation.Divide(Max(across.results - roll.left, 0) + across.dilation - 1);

  // sums[k] lacks k more rows. Each row moves every sum down by one as it adds to it.
  float sums[kSide][kColumns * V] = {};
#pragma unroll 1
  for (int row = 1 - kSide; row < roll.rows; ++row) {
    float x[kColumns + kSide - 1][V];
    sources.Next(x);
    Each<kSide>([&](int k) {
      Each<kColumns * V>([&](int e) {
        float sum = k + 1 < kSide ? sums[Min(k + 1, kSide - 1)][e] : bias[e % V];
        Each<kSide>([&](int kw) {
          sum += x[e / V + kw][e % V] * weights[(kSide - 1 - k) * kSide + kw][e % V];
        });
        sums[k][e] = sum;
      });
    });
    if (row < 0) continue;
    auto each_column = [&](auto f) {
      Each<kColumns>([&](int j) {
        if (j < columns) f(j, int64_t{step} * j);
      });
    };
    if (!kBare && p.residual) {
      each_column([&](int j, int64_t offset) {
        float residual[V];
        Load(static_cast<const T*>(p.residual) + at + offset, residual);
        Each<V>([&](int i) { sums[0][j * V + i] += residual[i]; });
      });
    }
    if (!kBare) p.activation.Apply(sums[0]);
    each_column([&](int j, int64_t offset) {
      float values[V];
      Each<V>([&](int i) { values[i] = sums[0][j * V + i]; });
      Store(result + offset, values);
    });
    at += pitch, result += pitch;
  }
}

template <typename T, int kSide>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<kSide>)
    DepthwiseRollingDwKernel(const __grid_constant__ ConvProblem p,
                             const __grid_constant__ Rolls rolls, float* partials) {
  constexpr int V = kChannels<kSide>, kTaps = kSide * kSide;
  const Place place(rolls, V);
  const Line &down = rolls.down, &across = rolls.across;
  float sums[kTaps][V] = {};
#pragma unroll 1
  for (int number = place.roll; number < rolls.count; number += place.blocks * rolls.lanes) {
    const Roll roll(rolls, number);
    auto xs = roll.Sources<V, kSide>(rolls, static_cast<const T*>(p.x) + place.channel);
    const T* image =
        static_cast<const T*>(p.y) + roll.image * down.results * across.results * rolls.channels;
    RowStream<T, V, kColumns> dys(image + place.channel, rolls, down.results, across.results,
                                  roll.top, roll.left, roll.rows);
    // The latest kSide rows of dy. The loop is unrolled as far, so that they never move.
    float dy[kSide][kColumns][V] = {};
#pragma unroll 1
    for (int row = 0; row < roll.rows + kSide - 1; row += kSide) {
      Each<kSide>([&](int newest) {
        if (row + newest >= roll.rows + kSide - 1) return;
        float x[kColumns + kSide - 1][V];
        xs.Next(x), dys.Next(dy[newest]);
        Each<kColumns>([&](int j) {
          Each<kTaps>([&](int k) {
            Each<V>([&](int i) {
              sums[k][i] += dy[(newest + kSide - k / kSide) % kSide][j][i] * x[j + k % kSide][i];
            });
          });
        });
      });
    }
  }

  float* table = reinterpret_cast<float*>(SharedMemory());
  Each<kTaps>([&](int k) { Store(table + (k * kThreads + threadIdx.x) * V, sums[k]); });
  __syncthreads();
  if (place.channel >= rolls.channels || place.lane >= rolls.lanes) return;
  const float* own = table + (threadIdx.x - place.lane * rolls.slab.value) * V;
  float* partial =
      partials + int64_t{blockIdx.x / (gridDim.x / place.blocks)} * kTaps * rolls.channels;
  for (int k = place.lane; k < kTaps; k += rolls.lanes) {
    float total[V] = {}, term[V];
    for (int lane = 0; lane < rolls.lanes; ++lane) {
      Load(own + (k * kThreads + lane * rolls.slab.value) * V, term);
      Each<V>([&](int i) { total[i] += term[i]; });
    }
    Store(partial + k * rolls.channels + place.channel, total);
  }
}

// Calls f(Tag<T>, Constant<kSide>) if these kernels take the problem.
template <typename F>
bool Dispatch(const Call& call, const ConvProblem& p, F f) {
  const auto& [d, h, w] = p.window;
  const int side = w.window;
  const bool fits = d.in == 1 && d.out == 1 && d.window == 1 && d.low == 0 && h.stride == 1 &&
                    w.stride == 1 && h.window == side && (side == 3 || side == 5 || side == 7) &&
                    h.dilation < kLongestAxis / 16 && call.Get("x").size() > 0 &&
                    call.Get("y").size() > 0;
  if (!fits || call.Get("x").type == DType::kF64) return false;
  DispatchFloat(call.Get("x").type, [&](auto tag) {
    if constexpr (sizeof(typename decltype(tag)::Type) < 8) {
      side == 3 ? f(tag, Constant<3>()) : side == 5 ? f(tag, Constant<5>()) : f(tag, Constant<7>());
    }
  });
  return true;
}

}  // namespace

bool TryRolling(const Call& call, const ConvProblem& p, bool transposed) {
  return Dispatch(call, p, [&](auto tag, auto side) {
    constexpr int kSide = decltype(side)::value;
    const Rolls rolls = PlanRolls<kSide>(p, transposed, 0);
    using T = typename decltype(tag)::Type;
    const bool bare = !p.residual && p.activation.kind == Activation::kNone;
    Launch(call,
           bare ? DepthwiseRollingKernel<T, kSide, kSide == 3>
                : DepthwiseRollingKernel<T, kSide, false>,
           rolls.grid, p, rolls, transposed);
  });
}

int TryRollingDw(const Call& call, const ConvProblem& p) {
  int partials = 0;
  Dispatch(call, p, [&](auto tag, auto side) {
    constexpr int kSide = decltype(side)::value;
    const int64_t room = call.workspace_bytes / (kSide * kSide * p.inputs * sizeof(float));
    Require(room > 0, "the workspace is too small");
    Rolls rolls = PlanRolls<kSide>(p, false, room);
    partials = PartSize(CeilDiv(rolls.count, rolls.lanes), room);
    rolls.grid.shared_bytes = kSide * kSide * kThreads * kChannels<kSide> * sizeof(float);
    Launch(call, DepthwiseRollingDwKernel<typename decltype(tag)::Type, kSide>, rolls.grid, p,
           rolls, static_cast<float*>(call.workspace));
  });
  return partials;
}

}  // namespace jaxdnn::cuda
