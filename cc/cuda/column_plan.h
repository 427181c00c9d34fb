// How a (samples, rows, channels) array is shared out for kernels that sum along its rows.
//
// The channels are cut into tiles, and a tile of a sample is a unit. A unit's rows are dealt to
// `splits` blocks, which meet at a grid-wide barrier to add their sums. One block runs on each
// multiprocessor, and the units pass in waves. More waves cost more barriers, but a wave that is
// small enough stays on the chip between its two passes.

#pragma once

#include "common/numeric.h"
#include "cuda/runtime.h"

namespace jaxdnn::cuda {

constexpr int kColumnThreads = 512;
// A slot of shared memory holds one vector for each thread.
constexpr int kSlotBytes = 16 * kColumnThreads;
// These slots serve the block's sums, and between them a stream that is read only once.
constexpr int kSpareSlots = 4;

struct ColumnWork {
  int64_t samples, rows, channels;
  int64_t pooled;  // Runs of this many channels must share a tile.
  DType type;
  int vector;
  int passes;    // Arrays read or written, if nothing is read twice.
  int streams;   // Arrays that go through slots of their own.
  int ring;      // The least number of slots for each of them.
  bool sums;     // Whether the blocks of a unit must meet.
  bool rereads;  // Whether the streams are needed again after that.
};

struct ColumnPlan {
  int64_t rows, channels, units;
  int pooled;
  int tile;   // In vectors.
  int lanes;  // Rows that a block takes in one step.
  int tiles, splits;
  int waves, units_per_wave;
  Divisor by_tile, by_tiles, by_splits, by_pooled;
  int steps, extra_rows;  // Each thread takes `steps` rows, and that many threads one more.
  int slots;              // For each stream.
  void* partials;         // Two sums for each channel of each block, for even and for odd waves.
  Grid grid;
};

ColumnPlan PlanColumns(const Call& call, const ColumnWork& work);

}  // namespace jaxdnn::cuda
