// A rolling depthwise convolution, or with kTransposed its data gradient.

#include "cuda/conv/depthwise_rolling.cuh"

namespace jaxdnn::cuda {

constexpr int kTaps = kSide * kSide;

using Totals = float[Room(Epilogue::kSums)][V];

__device__ __forceinline__ void RollDown(const Parameters& p, const Place& place, int number,
                                         Totals& totals) {
  const Rolls& rolls = p.rolls;
  const Roll roll(rolls, number);
  const Line &down = rolls.down, &across = rolls.across;
  auto sources = roll.Sources(rolls, p.source + place.channel);

  float weights[kTaps][V];
  Each<kTaps>([&](int k) {
    const int64_t tap = kTransposed ? kTaps - 1 - k : k;
    Load(p.w + tap * rolls.channels + place.channel, weights[k]);
  });
  // Or the compiler keeps them packed, and converts them again for each row. Larger windows need
  // the registers that this saves.
  Each<(kSide == 3 ? kTaps * V : 0)>([&](int i) { KeepInRegister(weights[i / V][i % V]); });
  const auto channels = p.epilogue.LoadChannels<V>(place.channel);
  const auto of_prologue = p.prologue.LoadChannels<V>(place.channel);

  int64_t at =
      ((roll.image * down.results + roll.top) * across.results + roll.left) * rolls.channels +
      place.channel;
  const int64_t pitch = int64_t{across.results} * rolls.channels * down.dilation;
  const int step = across.dilation * rolls.channels;
  const int columns =
      across.by_dilation.Divide(Max(across.results - roll.left, 0) + across.dilation - 1);

  // sums[k] lacks k more rows. Each row moves every sum down by one as it adds to it.
  float sums[kSide][kColumns][V] = {};
#pragma unroll 1
  for (int row = 1 - kSide; row < roll.rows; ++row) {
    float x[kColumns + kSide - 1][V];
    sources.Next(x, of_prologue);
    Epilogue::Inputs<V> inputs[kColumns] = {};
    auto fetch = [&](int j) {
      if (row >= 0 && j < columns) inputs[j] = p.epilogue.Fetch<V>(at + int64_t{step} * j);
    };
    // Neighbouring threads share a sector, so between them they prefetch all columns.
    const int ahead = row + rolls.rows_ahead, own = threadIdx.x % kColumns;
    if (ahead >= 0 && ahead < roll.rows && own < columns) {
      p.epilogue.Prefetch(at + (ahead - Max(row, 0)) * pitch + int64_t{step} * own);
    }
    if (kSide == 3) Each<kColumns>(fetch);  // Larger windows have no registers to spare.
    Each<kSide>([&](int k) {
      Each<kColumns * V>([&](int e) {
        const int j = e / V, i = e % V;
        float sum = k + 1 < kSide ? sums[Min(k + 1, kSide - 1)][j][i] : 0;
        Each<kSide>(
            [&](int kw) { sum += x[j + kw][i] * weights[(kSide - 1 - k) * kSide + kw][i]; });
        sums[k][j][i] = sum;
      });
    });
    if (row < 0) continue;
    if (kSide > 3) Each<kColumns>(fetch);
    Each<kColumns>([&](int j) {
      const auto outputs = Epilogue::Apply(sums[0][j], inputs[j], channels);
      if (j < columns) {
        p.epilogue.Write(at + int64_t{step} * j, outputs);
        Each<Epilogue::kSums * V>(
            [&](int i) { totals[i / V][i % V] += outputs.terms[i / V][i % V]; });
      }
    });
    at += pitch;
  }
}

// A thread has one roll. With sums it has several, so that few blocks leave a partial sum.
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    DepthwiseRollingKernel(const __grid_constant__ Parameters p) {
  const Place place(p.rolls);
  Totals totals = {};
#pragma unroll 1
  for (int number = place.roll; number < p.rolls.count; number += place.blocks * p.rolls.lanes) {
    RollDown(p, place, number, totals);
    if (Epilogue::kSums == 0) return;
  }
  if constexpr (Epilogue::kSums > 0) StorePartialSums(p.rolls, place, totals, p.sums);
}

}  // namespace jaxdnn::cuda
