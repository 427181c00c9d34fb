// The weight gradient of a rolling depthwise convolution. Each block leaves a partial sum.
// With kSumsDy, that has one more row, which is the gradient of a bias.

#include "cuda/conv/depthwise_rolling.cuh"

namespace jaxdnn::cuda {

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    DepthwiseRollingDwKernel(const __grid_constant__ Parameters p) {
  constexpr int kTaps = kSide * kSide;
  const Rolls& rolls = p.rolls;
  const Place place(rolls);
  const Line &down = rolls.down, &across = rolls.across;
  const auto of_prologue = p.prologue.LoadChannels<V>(Min(place.channel, rolls.channels - V));
  float sums[kTaps + kSumsDy][V] = {};
#pragma unroll 1
  for (int number = place.roll; number < rolls.count; number += place.blocks * rolls.lanes) {
    const Roll roll(rolls, number);
    auto xs = roll.Sources(rolls, p.x + place.channel);
    const T* image = p.dy + roll.image * down.results * across.results * rolls.channels;
    RowStream<kColumns> dys(image + place.channel, rolls, down.results, across.results, roll.top,
                            roll.left, roll.rows);
    // The latest kSide rows of dy. The loop is unrolled as far, so that they never move.
    float dy[kSide][kColumns][V] = {};
#pragma unroll 1
    for (int row = 0; row < roll.rows + kSide - 1; row += kSide) {
      Each<kSide>([&](int newest) {
        if (row + newest >= roll.rows + kSide - 1) return;
        float x[kColumns + kSide - 1][V];
        xs.Next(x, of_prologue);
        dys.Next(dy[newest]);
        Each<kColumns>([&](int j) {
          Each<V * kSumsDy>([&](int i) { sums[kTaps - 1 + kSumsDy][i] += dy[newest][j][i]; });
          Each<kTaps>([&](int k) {
            Each<V>([&](int i) {
              sums[k][i] += dy[(newest + kSide - k / kSide) % kSide][j][i] * x[j + k % kSide][i];
            });
          });
        });
      });
    }
  }

  StorePartialSums(rolls, place, sums, p.partials);
}

}  // namespace jaxdnn::cuda
