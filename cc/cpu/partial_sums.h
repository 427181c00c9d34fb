// Sums over many rows, in parts that depend only on the shape, so that any number of threads gives
// the same bits.

#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace jaxdnn::cpu {

// Returns (samples, size) sums. add(sample, first row, end row, sums) adds at most `run` rows into
// `size` values of type A, which then go into doubles. A row touches about `cost` elements.
template <typename A, typename Add>
std::vector<double> SumRows(const Call& call, int64_t samples, int64_t rows, int64_t size,
                            int64_t cost, int64_t run, Add add) {
  constexpr int64_t kWantedTasks = 32;
  const int64_t runs = CeilDiv(rows, run);
  const int64_t worthwhile = Min<double>(runs, 1.0 * rows * cost / (16.0 * size + 20'000));
  const int64_t parts =
      Clamp<int64_t>(worthwhile, 1, CeilDiv(kWantedTasks, Max<int64_t>(samples, 1)));
  std::vector<double> partials(samples * parts * size);
  ParallelFor(call, samples * parts, rows / parts * cost, [&](int64_t begin, int64_t end) {
    std::vector<A> sums(size);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task % parts;
      for (int64_t at = runs * part / parts; at < runs * (part + 1) / parts; ++at) {
        std::fill(sums.begin(), sums.end(), 0);
        add(task / parts, at * run, Min((at + 1) * run, rows), sums.data());
        for (int64_t i = 0; i < size; ++i) partials[task * size + i] += sums[i];
      }
    }
  });
  std::vector<double> totals(samples * size);
  for (int64_t task = 0; task < samples * parts; ++task) {
    double* total = totals.data() + task / parts * size;
    for (int64_t i = 0; i < size; ++i) total[i] += partials[task * size + i];
  }
  return totals;
}

}  // namespace jaxdnn::cpu
