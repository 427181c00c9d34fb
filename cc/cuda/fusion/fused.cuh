// The one prologue and epilogue of every kernel that is specialised at run time.
//
// jaxdnn/_fusion/program.py prints `Code`, which works on a single element. `Fused` holds its
// arrays, and extends it to the V elements that a thread has at hand.

#pragma once

#include "cuda/arch/intrinsics.cuh"
#include "cuda/arch/pack.cuh"
#include "cuda/fusion/functions.cuh"

namespace jaxdnn::cuda {

// C++ has no arrays of length 0.
__host__ __device__ constexpr int Room(int count) { return Max(count, 1); }

template <typename T, typename Code>
struct Fused : Code {
  using A = Wide<T>;
  using Code::kByChannel, Code::kBySample, Code::kPrepared, Code::kResults, Code::kSums,
      Code::kTensors, Code::kWideResults, Code::kWideTensors;

  const T* tensors[Room(kTensors)];
  const A* by_channel[Room(kByChannel + kBySample)];  // The last have a row for each sample.
  T* results[Room(kResults)];
  A* wide[Room(kWideTensors + kWideResults)];  // Tensors and then results, in the type of sums.
  uint8_t* in_fp8;
  uint8_t* mask;  // A byte for 16 bytes of a tensor, and in it a bit for each element.

  // What is the same for a whole channel, such as a frozen norm's scale / sqrt(var + eps).
  template <int V>
  struct Channels {
    A values[V][Room(kPrepared)];
  };

  template <int V>
  struct Inputs {
    Pack<T, V> tensors[Room(kTensors)];
    Pack<A, V> wide[Room(kWideTensors)];
    uint32_t bits;
    A supplied[V];  // A tensor that the kernel computes again, as a norm's gradient does.
  };

  template <int V>
  struct Outputs {
    A results[Room(kResults)][V];
    A wide[Room(kWideResults)][V];
    A in_fp8[V];
    A terms[Room(kSums)][V];  // Of the sums, which the kernel adds up.
    bool bits[V];
  };

  // `row` is where the sample's row starts, in the arrays that have one for each.
  template <int V>
  __device__ __forceinline__ Channels<V> LoadChannels(int64_t first, int64_t row = 0) const {
    A given[Room(kByChannel + kBySample)][V];
    Each<kByChannel + kBySample>(
        [&](int k) { Load(by_channel[k] + first + (k < kByChannel ? 0 : row), given[k]); });
    Channels<V> channels;
    Each<V>([&](int i) { Code::Prepare(given, i, channels.values[i]); });
    return channels;
  }

  // Reads neighbouring elements straight from memory. A kernel that streams them does without.
  template <int V>
  __device__ __forceinline__ Inputs<V> Fetch(int64_t at) const {
    Inputs<V> inputs;
    Each<kTensors>([&](int k) { inputs.tensors[k] = *Packs<V>(tensors[k] + at); });
    Each<kWideTensors>([&](int k) { inputs.wide[k] = *Packs<V>(wide[k] + at); });
    if constexpr (Code::kReadsMask) {
      constexpr unsigned kBits = 16 / sizeof(T);
      inputs.bits = mask[static_cast<uint64_t>(at) / kBits] >> static_cast<unsigned>(at) % kBits;
    }
    return inputs;
  }

  // Asks L2 for what a later `Fetch` will read.
  __device__ __forceinline__ void Prefetch(int64_t at) const {
    Each<kTensors>([&](int k) { PrefetchToL2(tensors[k] + at); });
    if constexpr (Code::kReadsMask)
      PrefetchToL2(mask + static_cast<uint64_t>(at) / (16 / sizeof(T)));
  }

  // Replaces each of `values` by the expression's value.
  template <int V>
  static __device__ __forceinline__ Outputs<V> Apply(A (&values)[V], const Inputs<V>& inputs,
                                                     const Channels<V>& channels) {
    A tensors[Room(kTensors)][V];
    Each<kTensors>([&](int k) { inputs.tensors[k].To(tensors[k]); });
    Outputs<V> outputs;
    Each<V>([&](int i) {
      values[i] = Code::Apply(values[i], tensors, inputs, channels.values[i], outputs, i);
    });
    return outputs;
  }

  // Writes the results and the mask straight to memory.
  template <int V>
  __device__ __forceinline__ void Write(int64_t at, const Outputs<V>& outputs) const {
    Each<kResults>([&](int k) { Store(results[k] + at, outputs.results[k]); });
    Each<kWideResults>([&](int k) { Store(wide[kWideTensors + k] + at, outputs.wide[k]); });
    if constexpr (Code::kWritesFp8) {
      Pack<uint8_t, V> bytes;
      Each<V / 4>([&](int i) { bytes.parts[i] = FourInFp8(outputs.in_fp8 + 4 * i); });
      Store(in_fp8 + at, bytes);
    }
    if constexpr (Code::kWritesMask) {
      static_assert(V * sizeof(T) == 16);
      uint32_t bits = 0;
      Each<V>([&](int i) { bits |= outputs.bits[i] ? 1 << i : 0; });
      mask[static_cast<uint64_t>(at) / V] = bits;
    }
  }
};

}  // namespace jaxdnn::cuda
