// What the passes of a depthwise convolution share, for a square window of kSide at stride 1.
//
// A thread rolls down the image with V channels of kColumns columns. The whole window and the
// unfinished rows stay in registers, so each row is loaded and converted once.

#pragma once

#include "cuda/arch/intrinsics.cuh"
#include "variant.cuh"

namespace jaxdnn::cuda {

// Peels a piece off a thread's number, and returns its first result.
__device__ __forceinline__ int FirstResult(const Line& line, int& number) {
  int piece = line.pieces.Peel(number);
  const int phase = line.by_dilation.Peel(piece);
  return piece * line.length * line.dilation + phase;
}

// Reads the rows of a roll, N columns each, one row ahead of their use.
template <int N>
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

  __device__ __forceinline__ void Next(float (&values)[N][V]) {
    Each<N>([&](int i) { packs_[i].To(values[i]); });
    Fetch();
  }

  // Padding stays zero.
  __device__ __forceinline__ void Next(float (&values)[N][V],
                                       const Prologue::Channels<V>& channels) {
    const uint32_t present = fetched_;
    Next(values);
    Each<Prologue::kIsIdentity ? 0 : N>([&](int i) {
      Prologue::Apply(values[i], {}, channels);
      Each<V>([&](int k) { values[i][k] = present >> i & 1 ? values[i][k] : 0; });
    });
  }

 private:
  __device__ __forceinline__ void Fetch() {
    fetched_ = left_ > 0 && unsigned(row_) < height_ ? columns_ : 0;
    Each<N>([&](int i) {
      packs_[i] = {};
      if (fetched_ >> i & 1) packs_[i] = *Packs<V>(at_ + int64_t{step_} * i);
    });
    if (prefetch_ >= 0 && left_ > rows_ahead_ &&
        unsigned(row_ + rows_ahead_ * row_step_) < height_) {
      PrefetchToL2(at_ + rows_ahead_ * pitch_ + prefetch_);
    }
    at_ += pitch_;
    row_ += row_step_;
    --left_;
  }

  int rows_ahead_, height_, row_, row_step_, left_, step_, prefetch_;
  uint32_t columns_ = 0, fetched_;
  int64_t pitch_;
  const T* at_;
  Pack<T, V> packs_[N];
};

// A thread's channels, and its first roll.
struct Place {
  int channel, lane, roll, blocks;  // `blocks` share each slab.

  __device__ explicit Place(const Rolls& rolls) : lane(threadIdx.x) {
    const int slabs = CeilDiv(rolls.channels, rolls.slab.value * V);
    channel = (blockIdx.x % slabs * rolls.slab.value + rolls.slab.Peel(lane)) * V;
    const bool active = channel < rolls.channels && lane < rolls.lanes;
    roll = active ? blockIdx.x / slabs * rolls.lanes + lane : rolls.count;
    blocks = gridDim.x / slabs;
  }
};

// The whole block adds up its lanes' sums, and writes them as its row of `partials`.
template <int kCount>
__device__ __forceinline__ void StorePartialSums(const Rolls& rolls, const Place& place,
                                                 const float (&sums)[kCount][V], float* partials) {
  float* table = reinterpret_cast<float*>(SharedMemory());
  Each<kCount>([&](int k) { Store(table + (k * kThreads + threadIdx.x) * V, sums[k]); });
  __syncthreads();
  if (place.channel >= rolls.channels || place.lane >= rolls.lanes) return;
  const float* own = table + (threadIdx.x - place.lane * rolls.slab.value) * V;
  float* partial =
      partials + int64_t{blockIdx.x / (gridDim.x / place.blocks)} * kCount * rolls.channels;
  for (int k = place.lane; k < kCount; k += rolls.lanes) {
    float total[V] = {}, term[V];
    for (int lane = 0; lane < rolls.lanes; ++lane) {
      Load(own + (k * kThreads + lane * rolls.slab.value) * V, term);
      Each<V>([&](int i) { total[i] += term[i]; });
    }
    Store(partial + k * rolls.channels + place.channel, total);
  }
}

struct Roll {
  int left, top, rows;
  int64_t image;

  __device__ Roll(const Rolls& rolls, int number) {
    const Line& down = rolls.down;
    left = FirstResult(rolls.across, number);
    top = FirstResult(down, number);
    image = number;
    rows =
        Min(down.length, down.by_dilation.Divide(Max(down.results - top, 0) + down.dilation - 1));
  }

  __device__ RowStream<kColumns + kSide - 1> Sources(const Rolls& rolls, const T* array) const {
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

}  // namespace jaxdnn::cuda
