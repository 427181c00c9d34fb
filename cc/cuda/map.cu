// The broadcasting, padding and offset map of cc/common/strided.h. A thread has one vector.

#include "common/strided.h"
#include "cuda/intrinsics.cuh"
#include "cuda/pack.cuh"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace {

constexpr int kThreads = 256;
// A thread has too few loads to keep memory busy, so it asks L2 for what a later one will need.
constexpr int kPrefetchBytes = 2 << 20;

// How every vector of an array can be accessed.
enum class Access { kAbsent, kVector, kWideVector, kRepeated, kIrregular };

struct Layout {
  Divisor axes[kMostAxes];  // The first counts vectors.
  int threads;
  Access access[4];  // Of the inputs, and y.
  bool streams[3];   // Whether an input is read once, from end to end.
};

// Returns false for a thread past the end.
template <int kRank>
__device__ __forceinline__ bool Place(const MapProblem& p, const Layout& layout,
                                      int (&point)[kRank], int& group) {
  int number = blockIdx.x * kThreads + threadIdx.x;
  if (number >= layout.threads) return false;
  Each<kRank>([&](int axis) {
    point[axis] = axis < kRank - 1 ? layout.axes[axis].Peel(number) : number;
    if (axis == p.rank - 1) group = point[axis];
  });
  return true;
}

// For arrays of fewer than 2^31 elements, none of them irregular. It needs a third of the
// instructions.
template <typename T, int V, int kRank>
__global__ void __launch_bounds__(kThreads, 5)
    RegularMapKernel(const __grid_constant__ MapProblem p, const __grid_constant__ Layout layout) {
  using A = Wide<T>;
  int point[kRank], group = 0;
  if (!Place(p, layout, point, group)) return;
  point[0] *= V;
  auto locate = [&](const Strided& array) {
    uint32_t at = 0;
    Each<kRank>([&](int i) { at += point[i] * static_cast<uint32_t>(array.strides[i]); });
    return at;
  };

  uint32_t at[3];
  bool inside[3];
  Pack<T, V> packs[3];
  Each<3>([&](int k) {
    const Strided& input = p.inputs[k];
    packs[k] = {}, inside[k] = true;
    if (layout.access[k] == Access::kAbsent) return;
    at[k] = locate(input);
    if (input.clipped) {
      Each<kRank>(
          [&](int i) { inside[k] &= i >= p.rank || point[i] < static_cast<int>(input.shape[i]); });
    }
    if (layout.access[k] != Access::kVector || !inside[k]) return;
    const T* from = reinterpret_cast<const T*>(input.data) + at[k];
    packs[k] = *Packs<V>(from);
    if (layout.streams[k] &&
        at[k] + kPrefetchBytes / uint32_t{sizeof(T)} < static_cast<uint32_t>(input.size)) {
      PrefetchToL2(from + kPrefetchBytes / sizeof(T));
    }
  });
  A values[3][V];
  Each<3>([&](int k) {
    const Access access = layout.access[k];
    if (access == Access::kVector) return packs[k].To(values[k]);
    if (access == Access::kWideVector && inside[k]) {
      return Load(reinterpret_cast<const A*>(p.inputs[k].data) + at[k], values[k]);
    }
    const A value = access == Access::kAbsent ? k == 1 : inside[k] ? p.inputs[k].Read<T>(at[k]) : 0;
    Each<V>([&](int i) { values[k][i] = value; });
  });
  p.Apply<sizeof(T) == 2>(group, values[0], values[1], values[2]);

  T* y = reinterpret_cast<T*>(p.y.data) + locate(p.y);
  if (p.accumulates) {
    Load(y, values[1]);
    Each<V>([&](int i) { values[0][i] += values[1][i]; });
  }
  Store(y, values[0]);
}

// The first `count` elements of a vector lie within the array, from `at` on.
struct Span {
  int64_t at;
  int count;
};

template <typename T, int V>
__device__ __forceinline__ bool IsWhole(const Strided& array, const Span& span) {
  const int size = array.wide ? sizeof(Wide<T>) : sizeof(T);
  return span.count == V && array.strides[0] == 1 &&
         reinterpret_cast<uintptr_t>(array.data + span.at * size) % 16 == 0;
}

template <typename T, int V>
__device__ __forceinline__ void Read(const Strided& array, const Span& span, Wide<T> (&values)[V]) {
  if (IsWhole<T, V>(array, span)) {
    array.wide ? Load(reinterpret_cast<const Wide<T>*>(array.data) + span.at, values)
               : Load(reinterpret_cast<const T*>(array.data) + span.at, values);
  } else if (array.strides[0] == 0 && span.count == V) {
    const Wide<T> value = array.Read<T>(span.at);
    Each<V>([&](int i) { values[i] = value; });
  } else {
    Each<V>([&](int i) {
      values[i] = i < span.count ? array.Read<T>(span.at + i * array.strides[0]) : 0;
    });
  }
}

template <typename T, int V, int kRank>
__global__ void __launch_bounds__(kThreads, 5)
    MapKernel(const __grid_constant__ MapProblem p, const __grid_constant__ Layout layout) {
  using A = Wide<T>;
  int point[kRank], group = 0;
  if (!Place(p, layout, point, group)) return;
  const int64_t first = int64_t{point[0]} * V;
  auto locate = [&](const Strided& array) {
    Span span = {first * array.strides[0], static_cast<int>(Min<int64_t>(p.shape[0] - first, V))};
    Each<kRank - 1>([&](int i) { span.at += point[i + 1] * array.strides[i + 1]; });
    if (!array.clipped) return span;
    span.count = Clamp<int64_t>(array.shape[0] - first, 0, span.count);
    Each<kRank - 1>([&](int i) {
      if (i + 1 < p.rank && point[i + 1] >= array.shape[i + 1]) span.count = 0;
    });
    return span;
  };

  A values[3][V];
  Each<3>([&](int k) {
    const Strided& input = p.inputs[k];
    Each<V>([&](int i) { values[k][i] = k == 1; });
    if (!input.data) return;
    const Span span = locate(input);
    const int64_t ahead = span.at + kPrefetchBytes / sizeof(T);
    if (layout.streams[k] && ahead < input.size) PrefetchToL2(input.data + ahead * sizeof(T));
    Read<T>(input, span, values[k]);
  });
  p.Apply(group, values[0], values[1], values[2]);

  const Span span = locate(p.y);
  if (p.accumulates) {
    Read<T>(p.y, span, values[1]);
    Each<V>([&](int i) { values[0][i] += values[1][i]; });
  }
  if (IsWhole<T, V>(p.y, span)) {
    p.y.wide ? Store(reinterpret_cast<A*>(p.y.data) + span.at, values[0])
             : Store(reinterpret_cast<T*>(p.y.data) + span.at, values[0]);
  } else {
    Each<V>([&](int i) {
      if (i < span.count) p.y.Write<T>(span.at + i * p.y.strides[0], values[0][i]);
    });
  }
}

Access AccessOf(const MapProblem& p, const Strided& array, int vector) {
  auto whole = [=](int64_t count) { return count % vector == 0; };
  if (!array.data) return Access::kAbsent;
  if (array.size > INT32_MAX || !whole(p.shape[0]) || !whole(array.shape[0]))
    return Access::kIrregular;
  if (array.strides[0] == 0) return Access::kRepeated;
  bool aligned = array.strides[0] == 1 && reinterpret_cast<uintptr_t>(array.data) % 16 == 0;
  for (int axis = 1; axis < p.rank; ++axis)
    aligned &= p.shape[axis] == 1 || whole(array.strides[axis]);
  return !aligned ? Access::kIrregular : array.wide ? Access::kWideVector : Access::kVector;
}

// Nearly all of it is read, and in order. Otherwise a prefetch would fetch what nothing needs.
bool Streams(const MapProblem& p, const Strided& input) {
  double used = 1;
  for (int axis = 0; axis < p.rank; ++axis) {
    if (input.strides[axis]) used *= Min(input.shape[axis], p.shape[axis]);
  }
  return input.data && !input.wide && input.strides[0] == 1 && used > 0.8 * input.size;
}

}  // namespace

void Map(const Call& call) {
  const MapProblem p(call);
  if (call.Has("base")) CopyUnlessAliased(call, call.Get("base"), call.Get("y"));
  DispatchFloat(p.type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    constexpr int V = 16 / sizeof(T);
    Layout layout = {};
    int64_t threads = 1;
    for (int axis = 0; axis < p.rank; ++axis) {
      const int64_t size = CeilDiv(p.shape[axis], axis ? 1 : V);
      Require(size <= (INT32_MAX - kThreads) / threads, "the array is too large");
      threads *= size, layout.axes[axis] = Divisor(size);
    }
    layout.threads = threads;
    for (int k = 0; k < 3; ++k) layout.streams[k] = Streams(p, p.inputs[k]);
    const int rank = p.rank - (call.groups == 1);
    for (int k = 0; k < 4; ++k) layout.access[k] = AccessOf(p, k < 3 ? p.inputs[k] : p.y, V);
    auto kernel = rank <= 2 ? MapKernel<T, V, 2> : MapKernel<T, V, kMostAxes>;
    if (rank <= 4 && layout.access[3] == Access::kVector &&
        !std::count(layout.access, layout.access + 3, Access::kIrregular)) {
      kernel = rank <= 2 ? RegularMapKernel<T, V, 2> : RegularMapKernel<T, V, 4>;
    }
    Launch(call, kernel, {dim3(CeilDiv(threads, kThreads)), kThreads}, p, layout);
  });
}

}  // namespace jaxdnn::cuda
