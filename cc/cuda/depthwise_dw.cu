// The weight gradient of a depthwise convolution. Each block sums over its share of the strips,
// and a second kernel adds the blocks' sums in a fixed order.

#include "cuda/depthwise.cuh"
#include "cuda/partials.h"
#include "cuda/targets.h"

namespace jaxdnn::cuda {
namespace {

// A thread has one quad of channels, one piece of the window (kTaps of one of its rows), and one
// lane of the block's strips. A block's pieces read the same data, and share it in L1.
struct Shares {
  Divisor slab, pieces;  // In a block.
  int lanes;
  int chunks, all_pieces;        // In a row of the window, and in all of it.
  Divisor rows, strips, planes;  // The digits of a strip's number.
  int all_strips, strips_per_block;
};

template <typename T, typename S>
__global__ void __launch_bounds__(kDepthwiseThreads, sizeof(T) == 2 && S::kTaps == 3 ? 3 : 2)
    DepthwiseDwKernel(const __grid_constant__ ConvProblem p, const __grid_constant__ Shares shares,
                      Wide<T>* partials) {
  using A = Wide<T>;
  const Axis &d = p.window.d, &h = p.window.h, &w = p.window.w;
  const int channels = p.inputs;
  int lane = threadIdx.x;
  const int c = (blockIdx.x * shares.slab.value + shares.slab.Peel(lane)) * kQuad;
  const int piece = blockIdx.y * shares.pieces.value + shares.pieces.Peel(lane);
  const bool active = c < channels && piece < shares.all_pieces && lane < shares.lanes;
  const int window_row = piece / shares.chunks, chunk = piece % shares.chunks * S::kTaps;
  const int reach_d = window_row / h.window * d.dilation - d.low;
  const int reach_h = window_row % h.window * h.dilation - h.low;
  const int reach_w = chunk * w.dilation - w.low;
  const int spacing = S::Spacing(w);

  A sums[S::kTaps][kQuad] = {};
  const int begin = blockIdx.z * shares.strips_per_block;
  const int end = active ? begin + Min(shares.strips_per_block, shares.all_strips - begin) : 0;
#pragma unroll 1
  for (int strip = begin + lane; strip < end; strip += shares.lanes) {
    int n = strip;
    const int oh = shares.rows.Peel(n), first = S::First(w, shares.strips.Peel(n));
    const int od = shares.planes.Peel(n);
    const int id = od * d.stride + reach_d, ih = oh * h.stride + reach_h;
    if (!d.Contains(id) || !h.Contains(ih)) continue;
    Pack<T, kQuad> x_packs[S::kInputs], dy_packs[S::kOutputs];
    LoadStrip(static_cast<const T*>(p.x) + p.window.InputAt(n, id, ih, 0) * channels + c,
              first * w.stride + reach_w, w.dilation, w.in, channels, x_packs);
    LoadStrip(static_cast<const T*>(p.y) + p.window.OutputAt(n, od, oh, 0) * channels + c, first,
              spacing, w.out, channels, dy_packs);
    A x[S::kInputs][kQuad];
    Each<S::kInputs>([&](int m) { x_packs[m].To(x[m]); });
    Each<S::kOutputs>([&](int j) {
      if (first + j * spacing >= w.out) return;  // Zero times an infinite x would be NaN.
      A dy[kQuad];
      dy_packs[j].To(dy);
      Each<S::kTaps>([&](int k) {
        Each<kQuad>([&](int i) { sums[k][i] += dy[i] * x[j * S::kStride + k][i]; });
      });
    });
  }

  A* table = reinterpret_cast<A*>(SharedMemory());
  const int lane_size = shares.slab.value * shares.pieces.value * kQuad;
  A* partial = partials + (blockIdx.z * p.window.taps() + window_row * w.window + chunk) * channels;
  Each<S::kTaps>([&](int k) {
    Store(table + threadIdx.x * kQuad, sums[k]);
    __syncthreads();
    if (active && lane == 0 && chunk + k < w.window) {
      for (int other = 1; other < shares.lanes; ++other) {
        Each<kQuad>(
            [&](int i) { sums[k][i] += table[other * lane_size + threadIdx.x * kQuad + i]; });
      }
      Store(partial + k * channels + c, sums[k]);
    }
    __syncthreads();
  });
}

// Returns the number of partial sums.
template <typename T, typename S>
int Run(const Call& call, const ConvProblem& p) {
  using A = Wide<T>;
  const Axis &d = p.window.d, &h = p.window.h, &w = p.window.w;
  const int64_t size = p.window.taps() * p.inputs, quads = p.inputs / kQuad;
  const int64_t strips = S::Count(w, w.out), all_strips = p.batch * d.out * h.out * strips;
  Require(size < kLongestAxis && all_strips < 2 * kLongestAxis - 1024, "the problem is too large");
  const int chunks = CeilDiv(w.window, S::kTaps), all_pieces = d.window * h.window * chunks;
  const int pieces = PartSize(all_pieces, 9);
  const int slab = PartSize(quads, kDepthwiseThreads / pieces / (h.window > 1 ? 2 : 1));
  const int lanes = kDepthwiseThreads / (slab * pieces);

  dim3 blocks(CeilDiv(quads, slab), CeilDiv(all_pieces, pieces));
  const int64_t room = call.workspace_bytes / (size * sizeof(A));
  Require(room > 0, "the workspace is too small");
  const int64_t wanted = 6 * CurrentDevice().multiprocessors / (blocks.x * blocks.y);
  const int64_t splits = Clamp<int64_t>(Min(wanted, all_strips / (4 * lanes)), 1, room);
  const int strips_per_block = Max<int64_t>(CeilDiv(all_strips, splits), 1);
  blocks.z = CeilDiv(all_strips, strips_per_block);
  const Shares shares = {Divisor(slab),   Divisor(pieces), lanes,
                         chunks,          all_pieces,      Divisor(h.out),
                         Divisor(strips), Divisor(d.out),  static_cast<int>(all_strips),
                         strips_per_block};
  A* partials = static_cast<A*>(call.workspace);
  const int threads = CeilDiv(slab * pieces * lanes, 32) * 32;
  Launch(call, DepthwiseDwKernel<T, S>, {blocks, dim3(threads), threads * kQuad * int{sizeof(A)}},
         p, shares, partials);
  return blocks.z;
}

}  // namespace

void DepthwiseDw(const Call& call) {
  for (int64_t group = 0; group < call.groups; ++group) {
    const ConvProblem p(call, ConvPass::kDw, group);
    DispatchDepthwise(call, p, [&](auto tag, auto strip) {
      int partials = TryRollingDw(call, p);
      if (!partials) partials = Run<typename decltype(tag)::Type, decltype(strip)>(call, p);
      AddPartials(call, partials, call.Get("w"), group);
    });
  }
}

}  // namespace jaxdnn::cuda
