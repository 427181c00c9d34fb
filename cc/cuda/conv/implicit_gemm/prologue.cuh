// Between the ring's copies and its consumers, the producers run the prologue on each patch.
//
// They do so in shared memory, and so once for an element however many taps read it. They leave
// what lies outside the array alone, since padding is zero after the prologue.

#pragma once

#include "variant.cuh"

namespace jaxdnn::cuda {

constexpr bool kPrologueInPatch = !Prologue::kIsIdentity && !kPrologueInFragments;

// What the producers have asked for in one step of the ring.
struct Arrival {
  static constexpr int kNoStep = -1, kNoPatch = 0;

  int place = kNoStep;
  int tile, channel;  // Those of the patch.
};

// A slot's own barrier says that its copies have landed. A second one, kStages slots further on,
// says that the producers have seen that, and have run the prologue.
class ConsumersRing {
 public:
  __device__ __forceinline__ int Take() { return ready_.Take() - kFirst; }

 private:
  static constexpr int kFirst = kPrologueInPatch ? kStages : 0;
  Ring ready_{kFirst, kFirst + kStages};
};

// One producer's part. It follows the copies at a distance, so that it need not wait for them.
template <typename Source>
class PrologueRunner {
 public:
  __device__ PrologueRunner(const Source& source, const Prologue& prologue, int table, int group)
      : source_(source), prologue_(prologue), table_(table), group_(group) {}

  // Called once a step's copies have started.
  __device__ __forceinline__ void Follow(Arrival latest) {
    if constexpr (kPrologueInPatch) {
      waiting_[kLag] = latest;
      if (waiting_[0].place != Arrival::kNoStep) Finish(waiting_[0]);
      Each<kLag>([&](int i) { waiting_[i] = waiting_[i + 1]; });
    }
  }

  __device__ __forceinline__ void CatchUp() {
#pragma unroll 1
    for (int i = 0; i < kLag && kPrologueInPatch; ++i) Follow({});
  }

 private:
  // Of the ring's other slots, the consumers are reading one, and the prologue runs on the next.
  static constexpr int kLag = Max(kStages - 2, 0);

  __device__ __forceinline__ void Finish(Arrival arrival) {
    const int slot = arrival.place == Arrival::kNoPatch ? landed_.Take() : Transform(arrival);
    Ring::Fill<false>(kStages + slot, 0);
  }

  // A thread takes the same vector of each of its pixels. Returns the slot.
  __device__ __forceinline__ int Transform(Arrival arrival) {
    constexpr int kVector = Source::kVector, kPixels = Source::kPixels, kAtOnce = 2;
    constexpr int kLanes = kProducers / (Source::kGroups * Source::kVectors);
    static_assert(Source::kPiece == kVector && Prologue::kTensors == 0 && kLanes > 0);
    unsigned lane = threadIdx.x % kProducers;
    const int vector = Peel<Source::kVectors>(lane), group = Peel<Source::kGroups>(lane);
    const int channel = arrival.channel + vector * kVector;
    const bool exists =
        lane < kLanes && group_ + group < source_.groups && channel < source_.channels;
    const Point corner = source_.Corner(arrival.tile);
    const auto channels = prologue_.template LoadChannels<kVector>(
        exists ? (group_ + group) * source_.channels + channel : 0,
        int64_t{corner.at[0]} * (source_.groups * source_.channels));
    const Origin origin = source_.OriginAt(corner);
    const int first = arrival.place + Source::Rows::Offset(group * Source::kVectors + vector);
    const auto* pixels = reinterpret_cast<const PatchPixel*>(SharedMemory() + table_);

    const int slot = landed_.Take();
#pragma unroll 1
    for (; exists && lane < kPixels; lane += kAtOnce * kLanes) {
      Pack<T, kVector>*places[kAtOnce], vectors[kAtOnce];
      bool is_inside[kAtOnce];
      Each<kAtOnce>([&](int i) {
        const int own = lane + i * kLanes, pixel = own < kPixels ? own : lane;
        const int place = Source::Rows::Swizzled(first + pixel * Source::Rows::kRowBytes);
        places[i] = reinterpret_cast<Pack<T, kVector>*>(SharedMemory() + place);
        vectors[i] = *places[i];
        is_inside[i] = own < kPixels && Source::IsInside(origin, pixels[pixel]);
      });
      Each<kAtOnce>([&](int i) {
        float values[kVector];
        vectors[i].To(values);
        Prologue::Apply(values, {}, channels);
        if (is_inside[i]) *places[i] = Pack<T, kVector>::From(values);
      });
    }
    // TMA will write over these.
    if constexpr (Source::kByTma) PublishWrites();
    return slot;
  }

  const Source& source_;
  const Prologue& prologue_;
  const int table_, group_;
  Ring landed_{0, kStages};
  Arrival waiting_[kLag + 1];
};

}  // namespace jaxdnn::cuda
