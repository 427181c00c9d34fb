// Any convolution's weight gradient, as a product whose rows are taps times inputs, whose columns
// are outputs, and whose depth is positions.
//
// A block keeps to some groups, a chunk of taps, a slab of inputs and some columns. It sums them
// over its share of the tiles, each a patch of x and one of dy, and leaves that sum in w's layout.
// Where one warp holds much of it, several hold the same, and each takes a part of every tile.

#include "variant.cuh"
// The variant's macros must come first.
#include "cuda/arch/wgmma_registers.cuh"
#include "cuda/conv/implicit_gemm/quad.cuh"

namespace jaxdnn::cuda {

constexpr int kVector = kVectorOf<T>;
constexpr int kWarpsOfProduct = kWarpsDown * kWarpsAcross, kWarps = kWarpsOfProduct * kWarpsDeep;

// A warp has kRowTiles times two vectors of rows, and kColumnTiles of columns, in each of its
// groups.
constexpr int kWarpTiles = kWarpGroups * kColumnTiles;
static_assert(kVector == kTileColumns && kWarpsAcross * kWarpTiles == Dy::kGroups * Dy::kVectors);
static_assert(2 * kWarpsDown * kRowTiles >= kChunkTaps * X::kVectors);
static_assert(!kWgmma || (kWarpsDown % 4 == 0 && kWarpsAcross * kWarpGroups == 1));

// Shared memory holds the barriers, the stages and two tables.
constexpr int kStageBytes = X::kBytes + Dy::kBytes;
constexpr int kXTable = kHeaderBytes + kStages * kStageBytes, kDyTable = kXTable + X::kTableBytes;
static_assert(kDyTable + Dy::kTableBytes <= kSharedBytes);
static_assert(kWarpsDeep == 1 || kHeaderBytes + 16 * 32 * kWarps * kWarpTiles <= kSharedBytes);

using Sums = float[kRowTiles][kWarpTiles][4];

// Where the block's part of w starts.
struct Part {
  int output, input, tap, group;
};

// A warp's first vector of rows and of columns, and which of those that hold the same it is.
struct Share {
  int row, column, layer;
};

// The bytes from a position's place in the patch of x to this lane's rows, before the swizzle.
using RowOffsets = int[kWarpGroups][kRowTiles];

__device__ __forceinline__ int StageAt(int slot) { return kHeaderBytes + slot * kStageBytes; }

__device__ __forceinline__ void Produce(const Parameters& p, Part part, int warp) {
  Ring ring(0, kStages);
#pragma unroll 1
  for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
    const Point corner = p.x.Corner(tile);
    Filling filling = {ring.Reserve(), warp};
    p.x.Load(filling, StageAt(filling.slot), kXTable, corner, part.group, part.input);
    p.dy.Load(filling, StageAt(filling.slot) + X::kBytes, kDyTable, corner, part.group,
              part.output);
    filling.End<X::kByTma || Dy::kByTma, X::kByTma && Dy::kByTma>();
  }
}

// Multiplies kSteps times 16 positions from `first` on, which lie a step of all layers apart.
template <int kSteps>
__device__ __forceinline__ void MultiplySteps(Sums& sums, int stage, const RowOffsets& rows,
                                              int first_column, int first) {
  const unsigned lane = threadIdx.x % 32;
  int places[kSteps];
  Each<kSteps>([&](int step) {
    places[step] = stage + X::Place(first + 16 * kWarpsDeep * step + lane / 16 * 8 + lane % 8);
  });
  auto left = [&](int step, int i, uint32_t (&a)[4], int group = 0) {
    LoadFactor<T, X::kByTma, true>(X::Rows::Swizzled(places[step] + rows[group][i]), a);
  };
  auto right = [&](int step) {
    return stage + X::kBytes + (first + 16 * kWarpsDeep * step) * Dy::Rows::kRowBytes;
  };
  if constexpr (kWgmma) {
    MultiplyInWarpgroup<T, Dy::Rows, true, kSteps>(left, right, sums);
  } else {
    Each<kSteps>([&](int step) {
      auto columns = [&](int tile, int next) {
        const int vector = first_column + (lane < 16 ? tile : next);
        return right(step) + Dy::Rows::At(lane % 16 * Dy::Rows::kRowBytes, vector);
      };
      uint32_t a[4], b[kWarpTiles][2];
      LoadRightFactors<T, Dy::kByTma, true>(columns, b);
      Each<kWarpGroups>([&](int group) {
        Each<kRowTiles>([&](int i) {
          left(step, i, a, group);
          Each<kColumnTiles>([&](int j) {
            MultiplyAdd<T>(a, b[group * kColumnTiles + j], sums[i][group * kColumnTiles + j]);
          });
        });
      });
    });
  }
}

template <int kSteps = kStepsAtOnce>
__device__ __forceinline__ void MultiplyTile(Sums& sums, int stage, const RowOffsets& rows,
                                             int first_column, int position) {
  constexpr int kApart = 16 * kWarpsDeep;
#pragma unroll 1
  for (; position + (kSteps - 1) * kApart < X::kPositions; position += kSteps * kApart) {
    MultiplySteps<kSteps>(sums, stage, rows, first_column, position);
  }
  if constexpr (kSteps > 1 && CeilDiv(X::kPositions, 16) % (kSteps * kWarpsDeep)) {
    MultiplyTile<1>(sums, stage, rows, first_column, position);
  }
}

// Leaves in the first layer of warps the sum of all layers, added in their order.
__device__ __forceinline__ void AddLayers(float (&sums)[kWarpTiles][4], Share share) {
  if constexpr (kWarpsDeep > 1) {
    constexpr int kThreads = 32 * kWarps;
    float* table = reinterpret_cast<float*>(SharedMemory() + kHeaderBytes) + 4 * threadIdx.x;
    SyncWarps(1, kWarps);
    Each<kWarpTiles>(
        [&](int j) { *Packs<4>(table + 4 * kThreads * j) = Pack<float, 4>::From(sums[j]); });
    SyncWarps(1, kWarps);
#pragma unroll 1
    for (int layer = 1; share.layer == 0 && layer < kWarpsDeep; ++layer) {
      Each<kWarpTiles>([&](int j) {
        float other[4];
        Load(table + 4 * (kThreads * j + 32 * kWarpsOfProduct * layer), other);
        Each<4>([&](int k) { sums[j][k] += other[k]; });
      });
    }
  }
}

// `column` counts from the block's first.
__device__ __forceinline__ Span Locate(const Parameters& p, Part part, int row, unsigned column) {
  const int tap = row / X::kVectors, element = row % X::kVectors * kVector + threadIdx.x % 32 / 4;
  const int in_run = element / X::kChannels, input = part.input + element % X::kChannels;
  const int group = part.group + column / Dy::kChannels;
  const int output = part.output + column % Dy::kChannels;
  const bool exists = tap < Min(kChunkTaps, kTaps - part.tap) && in_run < X::kRun &&
                      input < p.x.channels && group < p.dy.groups;
  const unsigned stored_row = ((part.tap + tap) * X::kRun + in_run) * p.x.channels + input;
  return {(stored_row * p.dy.groups + group) * p.dy.channels + output,
          exists ? p.dy.channels - output : 0};
}

// Writes a tile of rows, which is two vectors of them from `row` on.
__device__ __forceinline__ void StoreRows(const Parameters& p, const float (&sums)[kWarpTiles][4],
                                          Part part, int row, int first_tile) {
  using Results = Quad<Result, Min(Dy::kPiece, kVectorOf<Result>)>;
  Each<CeilDiv(2 * kWarpTiles, Results::kItems)>([&](int round) {
    float pairs[Results::kVector];
    Each<Results::kVector>([&](int i) {
      const int item = (round * Results::kItems + i / 2) % (2 * kWarpTiles);
      pairs[i] = sums[item % kWarpTiles][item / kWarpTiles * 2 + i % 2];
    });
    const unsigned own = round * Results::kItems + Results::OwnItem();
    const int column = (first_tile + own % kWarpTiles) * kTileColumns + Results::OwnColumn();
    Span to = Locate(p, part, row + own / kWarpTiles, column);
    if (own >= 2 * kWarpTiles) to.count = 0;
    Results::Write(p.results + int64_t{blockIdx.y} * p.weights, to, pairs);
  });
}

__device__ __forceinline__ void Consume(const Parameters& p, Part part, unsigned warp) {
  Share share;
  share.row = Peel<kWarpsDown>(warp) * 2 * kRowTiles;
  share.column = Peel<kWarpsAcross>(warp) * kWarpTiles;
  share.layer = kWarpsDeep > 1 ? warp : 0;
  // Rows past the last tap read that one again, and are not stored.
  RowOffsets rows;
  Each<kWarpGroups * kRowTiles>([&](int k) {
    const int group = k / kRowTiles, i = k % kRowTiles;
    const int row = share.row + 2 * i + threadIdx.x / 8 % 2;
    const int vector = (share.column / Dy::kVectors + group) * X::kVectors + row % X::kVectors;
    rows[group][i] =
        kTapPlaces[Min(part.tap + row / X::kVectors, kTaps - 1)] + X::Rows::Offset(vector);
  });

  Sums sums = {};
  Ring ring(0, kStages);
#pragma unroll 1
  for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
    const int slot = ring.Take();
    if constexpr (kWgmma && !Dy::kByTma) PublishWrites();
    MultiplyTile(sums, StageAt(slot), rows, share.column, 16 * share.layer);
    Ring::Free(slot);
  }

  Each<kRowTiles>([&](int i) {
    AddLayers(sums[i], share);
    if (share.layer == 0) StoreRows(p, sums[i], part, share.row + 2 * i, share.column);
  });
}

__global__ void __launch_bounds__(32 * (kWarps + kProducerWarps), kResidentBlocks)
    ImplicitGemmDwKernel(const __grid_constant__ Parameters p) {
  int block = blockIdx.x;
  Part part;
  part.output = p.column_tiles.Peel(block) * Dy::kChannels;
  part.input = p.slabs.Peel(block) * X::kChannels;
  part.tap = p.chunks.Peel(block) * kChunkTaps;
  part.group = block * X::kGroups;
  Each<kStages>([&](int slot) {
    X::Clear(StageAt(slot));
    Dy::Clear(StageAt(slot) + X::kBytes);
  });
  p.x.Tabulate(kXTable);
  p.dy.Tabulate(kDyTable);
  InRoles<kWarps, kConsumerRegisters, kProducerRegisters>(
      [&](int warp) { Consume(p, part, warp); }, [&](int warp) { Produce(p, part, warp); });
}

}  // namespace jaxdnn::cuda
