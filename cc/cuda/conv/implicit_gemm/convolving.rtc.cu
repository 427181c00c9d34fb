// Any convolution's forward pass or data gradient, as a product whose rows are a tile's positions,
// whose columns are channels of the result, and whose depth is taps times channels of the source.
//
// A block keeps to some groups and columns, and goes through its share of the tiles. The depth is
// cut into slabs of channels, each with its own patch, and a slab into chunks of taps, each with
// its own weights. Each chunk is a step of the ring, which runs on into the next tile.
// Where there are too few tiles to fill the card, blocks share out the slabs too.
//
// A strided data gradient has a phase for each remainder of a position by the stride. Each phase
// has just the taps that reach it, so no zeros are multiplied.

#include "cuda/conv/implicit_gemm/finishers.cuh"
#include "cuda/conv/implicit_gemm/fragment_prologue.cuh"
#include "cuda/conv/implicit_gemm/prologue.cuh"
#include "cuda/conv/implicit_gemm/roles.cuh"
// The variant's macros must come first.
#include "cuda/arch/wgmma_registers.cuh"

namespace jaxdnn::cuda {

constexpr int kWarps = kWarpsDown * kWarpsAcross;
static_assert(!kWgmma ||
              (kWarpsDown % 4 == 0 && kWarpsAcross * kWarpGroups == 1 && kVectors % 2 == 0));

// Shared memory holds the barriers, the patches, the chunks, the finishers' ring and tables.
constexpr int kFirstChunk = kHeaderBytes + kPatchSlots * Source::kBytes;
constexpr int kFirstSums = kFirstChunk + kChunkSlots * kChunkBytes;
constexpr int kPixelTable = kFirstSums + Finishers<kFirstSums>::kBytes;
constexpr int kChannelTable = kPixelTable + Source::kTableBytes;
constexpr int kPrologueTable = kChannelTable + kChannelTableBytes;
static_assert(kPrologueTable <= kSharedBytes);

// The first channel of a block's first slab.
__device__ __forceinline__ int FirstChannel(const Parameters& p) {
  return (kBySample ? 0 : blockIdx.z) * p.slabs * Source::kChannels;
}

__device__ __forceinline__ PrologueAlongDepth PrologueOfBlock(const Parameters& p) {
  return {kPrologueTable, p.source.channels - FirstChannel(p)};
}

struct Step {
  int phase, slab, tap, end;

  // With a single slab, all phases read the same patch.
  __device__ __forceinline__ bool StartsPatch(const Parameters& p) const {
    return tap == kPhaseStarts[phase] && (phase == 0 || p.slabs > 1);
  }

  // The place of its first tap's weights, when it has this slot of the ring.
  __device__ __forceinline__ int Weights(int slot) const {
    if (kKeepsWeights) return kFirstChunk + slab * kChunkBytes + tap * kTapRows * Chunk::kRowBytes;
    return kFirstChunk + slot * kChunkBytes;
  }
};

// A phase without taps still takes a step.
template <typename F>
__device__ __forceinline__ void ForEachStep(const Parameters& p, int phase, F f) {
  const int end = kPhaseStarts[phase + 1];
#pragma unroll 1
  for (int slab = 0; slab < p.slabs; ++slab) {
    int tap = kPhaseStarts[phase];
#pragma unroll 1
    do {
      f(Step{phase, slab, tap, Min(tap + kChunkTaps, end)});
      tap += kChunkTaps;
    } while (tap < end);
  }
}

// Patches go round their own slots, of which there are enough to outlast the ring's steps.
__device__ __forceinline__ int NextPatch(int place) {
  return place + Source::kBytes >= kFirstChunk ? kHeaderBytes : place + Source::kBytes;
}

__device__ __forceinline__ void Produce(const Parameters& p, Part part, int warp) {
  Ring ring(0, kStages);
  PrologueRunner<Source> prologue(p.source, p.prologue, kPixelTable, part.group);
  const int first_tile = OwnSample() * p.tiles;
  int patch = kFirstChunk;
#pragma unroll 1
  for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
    const Point corner = p.source.Corner(first_tile + tile);
#pragma unroll 1
    for (int phase = 0; phase < kPhases; ++phase) {
      ForEachStep(p, phase, [&](Step step) {
        Filling filling = {ring.Reserve(), warp};
        const int channel = FirstChannel(p) + step.slab * Source::kChannels;
        if (step.StartsPatch(p)) {
          patch = NextPatch(patch);
          p.source.Load(filling, patch, kPixelTable, corner, part.group, channel);
        }
        if (!kKeepsWeights || tile == blockIdx.y) {
          LoadChunk(p, filling, step.Weights(filling.slot), part, channel, step.tap, step.end);
        }
        filling.End<Source::kByTma || kWeightsByTma, Source::kByTma && kWeightsByTma>();
        const int place = step.StartsPatch(p) ? patch : Arrival::kNoPatch;
        prologue.Follow({place, first_tile + tile, channel});
      });
      if (!kFinisherWarps) PrefetchTensors(p, threadIdx.x % kProducers, part, corner, phase);
    }
  }
  prologue.CatchUp();
}

// Where a warp's factors lie.
struct Factors {
  int patch, weights;
  int rows[kRowTiles];  // The places of this lane's rows in the patch.
  int first_tile;
  PrologueAlongDepth prologue;
};

// A product takes two vectors of depth, which may be those of two taps.
template <int kTaps>
__device__ __forceinline__ void MultiplyTaps(Sums& sums, const Factors& at, int first_tap) {
  const unsigned lane = threadIdx.x % 32, upper = lane / 16, odd = lane / 8 % 2;
  const int first_vector = at.first_tile / kGroupTiles * kVectors;
  const Matrix own = Matrix::At(0, at.first_tile);
  int places[kTaps];
  Each<kTaps>([&](int i) { places[i] = at.patch + kTapPlaces[first_tap + i]; });
  Each<CeilDiv(kTaps * kVectors, 2)>([&](int step) {
    // A last product with one vector reads it twice, and clears the copy.
    const int depth = 2 * step, next = Min(depth + 1, kTaps * kVectors - 1);
    auto weights = [&](int tile, int next_tile) {
      const Matrix first = Matrix::At(depth, tile), deeper = Matrix::At(next, tile);
      const Matrix beside = Matrix::At(depth, next_tile);
      const int row = own.row + odd * (deeper.row - first.row) + upper * (beside.row - first.row);
      const int vector = own.vector + first.vector + odd * (deeper.vector - first.vector) +
                         upper * (beside.vector - first.vector);
      return at.weights + (first.row + row) * Chunk::kRowBytes +
             Chunk::At(lane % 8 * Chunk::kRowBytes, vector);
    };
    uint32_t a[4], b[kWarpTiles][2];
    LoadRightFactors<T, kWeightsByTma, kDepthInRows>(weights, b);
    if (next == depth) Each<kWarpTiles>([&](int j) { b[j][1] = 0; });
    const int place = upper ? places[next / kVectors] : places[depth / kVectors];
    const int vector = first_vector + (upper ? next % kVectors : depth % kVectors);
    Each<kWarpGroups>([&](int group) {
      Each<kRowTiles>([&](int i) {
        const int pixel = Source::Rows::At(place + at.rows[i], vector + group * kVectors);
        LoadFactor<T, Source::kByTma, false>(pixel, a);
        if constexpr (kPrologueInFragments) at.prologue.Run(a, depth * kVector);
        if (next == depth) a[2] = a[3] = 0;
        Each<kColumnTiles>([&](int j) {
          MultiplyAdd<T>(a, b[group * kColumnTiles + j], sums[i][group * kColumnTiles + j]);
        });
      });
    });
  });
}

template <int kTaps>
__device__ __forceinline__ void MultiplyTapsInWarpgroup(Sums& sums, const Factors& at,
                                                        int first_tap) {
  auto left = [&](int step, int i, uint32_t (&a)[4]) {
    const int place = at.patch + kTapPlaces[first_tap + 2 * step / kVectors] + at.rows[i];
    const int vector = 2 * step % kVectors | threadIdx.x / 16 % 2;
    LoadFactor<T, Source::kByTma, false>(Source::Rows::At(place, vector), a);
    if constexpr (kPrologueInFragments) at.prologue.Run(a, 2 * step * kVector);
  };
  auto right = [&](int step) {
    const Matrix first = Matrix::At(2 * step, 0);
    return at.weights + first.row * Chunk::kRowBytes + Chunk::Offset(first.vector);
  };
  MultiplyInWarpgroup<T, Chunk, kDepthInRows, kTaps * kVectors / 2>(left, right, sums);
}

// Several taps in one pass of the loop let the loads of each start during the one before.
template <int kTaps = kTapsAtOnce>
__device__ __forceinline__ void MultiplyChunk(Sums& sums, Factors at, int tap, int end) {
#pragma unroll 1
  for (; tap + kTaps <= end; tap += kTaps, at.weights += kTaps * kTapRows * Chunk::kRowBytes) {
    if constexpr (kWgmma) {
      MultiplyTapsInWarpgroup<kTaps>(sums, at, tap);
    } else {
      MultiplyTaps<kTaps>(sums, at, tap);
    }
  }
  if constexpr (kTaps > 1 && kHasOddTaps) MultiplyChunk<(kTaps > 2 ? 2 : 1)>(sums, at, tap, end);
}

__device__ __forceinline__ void Consume(const Parameters& p, Part part, int warp) {
  const int top = warp % kWarpsDown * kWarpStep;
  Factors at = {kFirstChunk};
  at.first_tile = kWarpsAcross > 1 ? warp / kWarpsDown * kWarpTiles : 0;
  Each<kRowTiles>(
      [&](int i) { at.rows[i] = Source::Place(top + kRowTileStep * i + threadIdx.x % 16); });
  ConsumersRing ring;
  Finishers<kFirstSums> finishers;
  Emitted emitted;
#pragma unroll 1
  for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
#pragma unroll 1
    for (int phase = 0; phase < kPhases; ++phase) {
      Sums sums = {};
      ForEachStep(p, phase, [&](Step step) {
        const int slot = ring.Take();
        if constexpr (kWgmma && !kWeightsByTma) {
          if (!kKeepsWeights || tile == blockIdx.y) PublishWrites();
        }
        if (step.StartsPatch(p)) at.patch = NextPatch(at.patch);
        at.weights = step.Weights(slot);
        at.prologue = PrologueOfBlock(p).From(step.slab * Source::kChannels);
        MultiplyChunk(sums, at, step.tap, step.end);
        constexpr bool kMayOvertake = !kWgmma && (Source::kByTma || kWeightsByTma);
        kMayOvertake ? FreeOnceRead(slot, sums, p.channels) : Ring::Free(slot);
      });
      if constexpr (kFinisherWarps > 0) {
        finishers.HandOver(sums, top, at.first_tile);
      } else {
        Finish(p, sums, emitted, part, CornerOf(p, tile), phase, top, at.first_tile, kChannelTable);
      }
    }
  }
  if (!kFinisherWarps) emitted.Store(p, part, warp, at.first_tile);
}

__global__ void __launch_bounds__(32 * (kWarps + kProducerWarps + kFinisherWarps), kResidentBlocks)
    ImplicitGemmKernel(const __grid_constant__ Parameters p) {
  int block = blockIdx.x;
  const int column_tile = p.column_tiles.Peel(block);
  const Part part = {block * Source::kGroups, column_tile * kColumns};
  Each<kPatchSlots>([&](int slot) { Source::Clear(kHeaderBytes + slot * Source::kBytes); });
  p.source.Tabulate(kPixelTable);
  TabulateChannels(p, part, kChannelTable);
  if constexpr (kPrologueInFragments) {
    PrologueOfBlock(p).Tabulate(p.prologue, FirstChannel(p), p.slabs * Source::kChannels + kVector,
                                int64_t{OwnSample()} * p.source.channels);
  }
  InRoles<kWarps>([&](int warp) { Consume(p, part, warp); },
                  [&](int warp) { Produce(p, part, warp); },
                  [&](auto thread) { Finishers<kFirstSums>().Run(p, part, thread); });
}

}  // namespace jaxdnn::cuda
