// A 1x1 convolution reads each element once, so its consumers run the prologue on their fragments.
//
// What lies outside the array must stay zero. Its other factor is zero too, but the prologue of a
// zero may be infinite.

#pragma once

#include "variant.cuh"

namespace jaxdnn::cuda {

using FragmentChannels = Prologue::Channels<8>;

// Keeps only the bits of `kept(i)` in word i.
template <typename F>
__device__ __forceinline__ void RunPrologue(uint32_t (&a)[4], const FragmentChannels& channels,
                                            F kept) {
  if constexpr (sizeof(T) == 2) {
    float values[8];
    BitCast<Pack<T, 8>>(a).To(values);
    Prologue::Apply(values, {}, channels);
    const auto rounded = Pack<T, 8>::From(values);
    Each<4>([&](int i) { a[i] = rounded.parts[i] & kept(i); });
  }
}

// For a product whose depth is channels. A lane meets them all, so their values are in a table.
struct PrologueAlongDepth {
  static constexpr int kWidth = Prologue::kPrepared == 3 ? 4 : Room(Prologue::kPrepared);

  int table, channels;  // Both count from a slab's first channel.

  // The whole block writes `count` rows, for the channels from `first` on.
  __device__ __forceinline__ void Tabulate(const Prologue& prologue, int first, int count,
                                           int64_t sample_row) const {
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const auto own = prologue.LoadChannels<1>(first + Min(i, channels - 1), sample_row);
      Each<Prologue::kPrepared>([&](int k) { Row(i)[k] = own.values[0][k]; });
    }
  }

  __device__ __forceinline__ PrologueAlongDepth From(int channel) const {
    return {table + channel * kWidth * int(sizeof(float)), channels - channel};
  }

  // The fragment has the 16 channels from `first` on.
  __device__ __forceinline__ void Run(uint32_t (&a)[4], int first) const {
    FragmentChannels own;
    Each<2>([&](int upper) {
      const auto pair = *Packs<2 * kWidth>(Row(first + 8 * upper + threadIdx.x % 4 * 2));
      Each<4 * Prologue::kPrepared>([&](int n) {
        own.values[4 * upper + n % 4][n / 4] = pair.parts[n % 2 * kWidth + n / 4];
      });
    });
    RunPrologue(a, own, [&](int i) { return first + i / 2 * 8 < channels ? ~0u : 0; });
  }

 private:
  __device__ __forceinline__ float* Row(int channel) const {
    return reinterpret_cast<float*>(SharedMemory() + table) + channel * kWidth;
  }
};

// For a product whose depth is positions. A lane has two channels in each of kCount fragments.
template <int kCount>
struct PrologueAlongRows {
  Prologue::Channels<1> values[kCount][2];
  int positions;  // Those of the tile that lie inside the array.

  // `first` is the first fragment's first channel.
  __device__ __forceinline__ void Load(const Prologue& prologue, int first, int channels,
                                       int sample) {
    Each<2 * kCount>([&](int i) {
      const int own = Min<int>(first + 8 * i + threadIdx.x % 32 / 4, channels - 1);
      values[i / 2][i % 2] = prologue.LoadChannels<1>(own, int64_t{sample} * channels);
    });
  }

  // The fragment has the 16 positions from `first` on.
  __device__ __forceinline__ void Run(uint32_t (&a)[4], int fragment, int first) const {
    FragmentChannels own;
    Each<8 * Prologue::kPrepared>(
        [&](int n) { own.values[n % 8][n / 8] = values[fragment][n / 2 % 2].values[0][n / 8]; });
    RunPrologue(a, own, [&](int i) {
      const int left = positions - int(first + i / 2 * 8 + threadIdx.x % 4 * 2);
      return left > 1 ? ~0u : left > 0 ? 0xffffu : 0;
    });
  }
};

}  // namespace jaxdnn::cuda
