#include "cuda/column_plan.h"

#include <limits>
#include <numeric>

#include "common/numeric.h"

namespace jaxdnn::cuda {
namespace {

// A cost model, in nanoseconds and bytes. Only its ranking of plans matters.
constexpr double kBytesPerNanosecondPerMultiprocessor = 26;  // When all of them share memory.
constexpr double kMostBytesPerNanosecondPerBlock = 40;
constexpr double kWaveCost = 7000;
constexpr double kBarrierCost = 2000;
constexpr double kUsefulShareOfL2 = 0.2;

double Cost(const ColumnWork& work, const ColumnPlan& plan, int64_t units_per_wave) {
  const Device& device = CurrentDevice();
  const double blocks = units_per_wave * plan.splits;
  const double row_bytes = plan.tile * work.vector * SizeOf(work.type);
  const double steps = CeilDiv(work.rows, plan.splits * plan.lanes);
  const double step_bytes = plan.lanes * row_bytes;
  const double kept =
      plan.slots + kUsefulShareOfL2 * device.l2_bytes / (blocks * work.streams * step_bytes);
  const double reread = work.rereads ? work.streams * Max(steps - kept, 0.0) : 0;
  const double rate = Min(kBytesPerNanosecondPerMultiprocessor * device.multiprocessors / blocks,
                          kMostBytesPerNanosecondPerBlock * step_bytes / kSlotBytes);
  // Memory serves short pieces of a row less well.
  const double scatter =
      plan.tiles == 1 ? 1 : 1 + (work.channels * SizeOf(work.type) % 64 ? 64 : 8) / row_bytes;
  const double partials = 6 * plan.splits * row_bytes / kMostBytesPerNanosecondPerBlock;
  const double meeting = work.sums && plan.splits > 1 ? kBarrierCost + partials : 0;
  const double wave = (steps * work.passes + reread) * step_bytes * scatter / rate;
  return CeilDiv(plan.units, units_per_wave) * (wave + meeting + kWaveCost);
}

}  // namespace

ColumnPlan PlanColumns(const Call& call, const ColumnWork& work) {
  const Device& device = CurrentDevice();
  const int64_t row_vectors = work.channels / work.vector;
  const int64_t grain = std::lcm<int64_t>(work.pooled, work.vector) / work.vector;
  Require(grain <= kColumnThreads, "a group of ", work.pooled, " channels is too wide");
  const int slots = (device.shared_bytes / kSlotBytes - kSpareSlots) / work.streams;
  Require(slots >= work.ring, "this GPU has too little shared memory");

  ColumnPlan best = {}, plan = {};
  plan.rows = work.rows, plan.channels = work.channels, plan.pooled = work.pooled;
  plan.slots = slots, plan.partials = call.workspace;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t wanted = 8; wanted <= kColumnThreads && plan.tile < row_vectors; wanted *= 2) {
    plan.tile = Min(row_vectors, Min(CeilDiv(wanted, grain), kColumnThreads / grain) * grain);
    plan.lanes = kColumnThreads / plan.tile;
    plan.tiles = CeilDiv(row_vectors, plan.tile);
    plan.units = work.samples * plan.tiles;
    const int64_t partial_bytes = 4 * plan.tile * work.vector * SizeOf(Widen(work.type));
    const int64_t fewest_waves = CeilDiv(plan.units, device.multiprocessors);
    for (int64_t waves = fewest_waves; waves < fewest_waves + 16 && waves <= plan.units; ++waves) {
      const int64_t units_per_wave = CeilDiv(plan.units, waves);
      int64_t blocks = device.multiprocessors;
      if (work.sums) blocks = Min(blocks, call.workspace_bytes / partial_bytes);
      plan.splits = Max<int64_t>(Min(blocks / units_per_wave, CeilDiv(work.rows, plan.lanes)), 1);
      plan.grid.blocks = units_per_wave * plan.splits;
      if (const double cost = Cost(work, plan, units_per_wave); cost < least) {
        least = cost, best = plan;
      }
    }
  }
  const int64_t stride = best.splits * best.lanes;
  Require(best.units < 1 << 30 && work.rows / stride < 1 << 30, "the array is too large");
  best.units_per_wave = best.grid.blocks.x / best.splits;
  best.waves = CeilDiv(best.units, best.units_per_wave);
  best.steps = work.rows / stride, best.extra_rows = work.rows % stride;
  best.by_tile = Divisor(best.tile), best.by_tiles = Divisor(best.tiles);
  best.by_splits = Divisor(best.splits), best.by_pooled = Divisor(best.pooled);
  if (!work.rereads) best.slots = work.ring;
  best.grid.threads = kColumnThreads;
  best.grid.shared_bytes = (kSpareSlots + work.streams * best.slots) * kSlotBytes;
  best.grid.cooperative = work.sums && best.splits > 1;
  return best;
}

}  // namespace jaxdnn::cuda
