// A patch is the part of an array that a tile of positions reads.
//
// It is copied to shared memory once, and each tap reads it from another start: the place of a
// position's tap is the position's place plus the tap's. Every array has four axes here, which are
// the batch and three in space. jaxdnn/_ops/conv/implicit_gemm/patch.py plans and prints `Layout`.

#pragma once

#include "cuda/arch/sections.cuh"
#include "cuda/conv/implicit_gemm/pipeline.cuh"
#include "cuda/conv/implicit_gemm/unaligned.cuh"

namespace jaxdnn::cuda {

constexpr int kAxes = 4;

struct Point {
  int at[kAxes];
};

// Element i of a segment is the array's (corner + i) * step + segment * segment_step - low.
struct PatchAxis {
  int tile, segments, length, segment_step, step;
  int box;   // The elements that TMA copies at once.
  int bits;  // Of its field in a PatchPixel's `fields`. An axis that the problem lacks has none.
};

// Where a pixel of the patch lies in the array, counted from the patch's first.
//
// `fields` holds its distance along each axis. The top bit of each field is a guard, so that two
// additions compare all axes with both ends of the array.
struct alignas(8) PatchPixel {
  uint32_t index, fields;
};

// A tile's patch in the array. Its pixel is inside if `above + fields` and `below - fields` both
// have all guards set. The first pixel's index may have wrapped round.
struct Origin {
  uint32_t index, above, below;
};

// A pixel is a row of `Rows`, with kGroups groups of kVectors vectors. Those are kChannels channels
// of each of kRun taps along the last axis, and then zeros. A run is how few channels come to fill
// a vector. Each combination of the axes' segments has kSegmentPixels rows.
template <typename T, typename Layout>
struct Patch : Layout {
  using Layout::kByTma, Layout::kChannels, Layout::kGroups, Layout::kPiece, Layout::kPixels,
      Layout::kRun, Layout::kSegmentPixels, Layout::kVectors;
  using Rows = Panels<Layout::kPanelVectors, Layout::kRows>;
  static constexpr int kVector = kVectorOf<T>;
  static constexpr int kTableBytes = Layout::kHasTable ? 16 * CeilDiv(kPixels, 2) : 0;

  // No panel of a patch that TMA loads has channels of two sections.
  InSections<std::conditional_t<kByTma, TensorMap, T*>, Layout::kSections> array;
  int sizes[kAxes], lows[kAxes];
  int groups, channels;  // The channels are those of one group.
  Divisor tiles_along[kAxes];

  // Calls f(axis) from the fastest axis to the slowest, with `axis.value` a constant.
  template <int kAxis = kAxes - 1, typename F>
  static __device__ __forceinline__ void EachAxis(F f) {
    if constexpr (Layout::kAlong[kAxis].bits > 0) f(Constant<kAxis>());
    if constexpr (kAxis > 0) EachAxis<kAxis - 1>(f);
  }

  // The first position of a tile.
  __device__ __forceinline__ Point Corner(int tile) const {
    Point corner = {};
    EachAxis([&](auto axis) {
      constexpr int kTile = Layout::kAlong[axis.value].tile;
      corner.at[axis] = tiles_along[axis].Peel(tile) * kTile;
    });
    return corner;
  }

  // Where a row of the product lies in its tile. Rows past the last position start again.
  static __device__ __forceinline__ Point Position(unsigned row) {
    Point position = {};
    EachAxis([&](auto axis) { position.at[axis] = Peel<Layout::kAlong[axis.value].tile>(row); });
    return position;
  }

  // The bytes from the patch's start to what a row of the product reads for the first tap.
  static __device__ __forceinline__ int Place(int row) {
    const Point position = Position(row);
    int place = 0, pitch = Rows::kRowBytes;
    EachAxis([&](auto axis) {
      constexpr int kLength = Layout::kAlong[axis.value].length;
      place += position.at[axis] * pitch;
      pitch *= kLength;
    });
    return place;
  }

  // The whole block writes the zeros that `Load` leaves out.
  static __device__ __forceinline__ void Clear(int place) {
    if constexpr (Layout::kHasGaps) {
      for (int i = 16 * threadIdx.x; i < Layout::kBytes; i += 16 * blockDim.x) {
        *reinterpret_cast<Pack<uint32_t, 4>*>(SharedMemory() + place + i) = {};
      }
    }
  }

  // The whole block fills the table that gathering and the prologue read.
  __device__ __forceinline__ void Tabulate(int table) const {
#pragma unroll 1
    for (int i = threadIdx.x; Layout::kHasTable && i < kPixels; i += blockDim.x) {
      PatchPixel pixel = {};
      unsigned within = i % kSegmentPixels, segment = i / kSegmentPixels, pitch = 1, shift = 0;
      EachAxis([&](auto axis) {
        constexpr PatchAxis kAxis = Layout::kAlong[axis.value];
        const unsigned distance = Peel<kAxis.length>(within) * kAxis.step +
                                  Peel<kAxis.segments>(segment) * kAxis.segment_step;
        pixel.index += distance * pitch;
        pixel.fields += distance << shift;
        pitch *= sizes[axis];
        shift += kAxis.bits;
      });
      reinterpret_cast<PatchPixel*>(SharedMemory() + table)[i] = pixel;
    }
  }

  __device__ __forceinline__ void Load(Filling& filling, int place, int table, const Point& corner,
                                       int first_group, int first_channel) const {
    if constexpr (kByTma) {
      LoadBoxes(filling, place, corner, first_group * channels + first_channel);
    } else if constexpr (kPiece * sizeof(T) < 4) {
      Realign(filling.Thread(), place, table, corner, first_group, first_channel);
    } else {
      Gather(filling.Thread(), place, table, OriginAt(corner), first_group, first_channel);
    }
  }

  __device__ __forceinline__ void LoadBoxes(Filling& filling, int place, const Point& corner,
                                            int channel) const {
    constexpr int kPanelChannels = Layout::kPanelVectors * kVector;
#pragma unroll 1
    for (int box = filling.warp; box < Layout::kBoxes; box += kProducerWarps) {
      Point start = {};
      unsigned rest = box;
      int pixel = 0, pitch = 1, segment_pitch = kSegmentPixels, pixels = 1;
      EachAxis([&](auto axis) {
        constexpr PatchAxis kAxis = Layout::kAlong[axis.value];
        const int first = Peel<kAxis.length / kAxis.box>(rest) * kAxis.box;
        const int segment = Peel<kAxis.segments>(rest);
        start.at[axis] =
            (corner.at[axis] + first) * kAxis.step + segment * kAxis.segment_step - lows[axis];
        pixel += first * pitch + segment * segment_pitch;
        pitch *= kAxis.length;
        segment_pitch *= kAxis.segments;
        pixels *= kAxis.box;
      });
      const int own = channel + rest * kPanelChannels;
      const Section section = array.Find(own);
      filling.Box(place + rest * Rows::kPanelBytes + pixel * Rows::kRowBytes,
                  array.of[section.number], start.at, own - section.start,
                  pixels * Rows::kRowBytes);
    }
  }

  __device__ __forceinline__ Origin OriginAt(const Point& corner) const {
    Origin origin = {};
    unsigned pitch = 1, shift = 0;
    EachAxis([&](auto axis) {
      constexpr PatchAxis kAxis = Layout::kAlong[axis.value];
      constexpr unsigned kGuard = 1u << (kAxis.bits - 1);
      const int start = corner.at[axis] * kAxis.step - lows[axis];
      origin.index += start * pitch;
      origin.above += (kGuard - Clamp<int>(-start, 0, kGuard)) << shift;
      origin.below += (kGuard + Clamp<int>(sizes[axis] - start, 0, kGuard) - 1) << shift;
      pitch *= sizes[axis];
      shift += kAxis.bits;
    });
    return origin;
  }

  static __device__ __forceinline__ bool IsInside(Origin origin, PatchPixel pixel) {
    const uint32_t guards = (origin.above + pixel.fields) & (origin.below - pixel.fields);
    return (~guards & Layout::kGuards) == 0;
  }

  // A thread copies the same piece of each of its pixels.
  __device__ __forceinline__ void Gather(unsigned lane, int place, int table, Origin origin,
                                         int first_group, int first_channel) const {
    constexpr int kPiecesOfGroup = kRun * kChannels / kPiece;
    constexpr int kLanes = kProducers / (kGroups * kPiecesOfGroup);
    constexpr int kCopies = CeilDiv(kPixels, kLanes);
    constexpr int kAtOnce = CeilDiv(kCopies, CeilDiv(kCopies, 8));
    const unsigned element = Peel<kPiecesOfGroup>(lane) * kPiece, group = Peel<kGroups>(lane);
    if (lane >= kLanes) return;

    const int channel = first_channel + element % kChannels;
    const Section section = array.Find(channel);
    const T* first =
        array.of[section.number] + ((first_group + group) * channels + channel - section.start);
    const unsigned pitch = section.width, along_run = element / kChannels * Layout::kRunStep;
    origin = {origin.index + along_run, origin.above + along_run, origin.below - along_run};
    if (first_group + group >= groups || channel >= channels) origin.above = 0;
    place += Rows::Offset(group * kVectors + element / kVector) + element % kVector * sizeof(T);
    const auto* pixels = reinterpret_cast<const PatchPixel*>(SharedMemory() + table);
#pragma unroll 1
    for (; lane < kPixels; lane += kAtOnce * kLanes) {
      CopyPieces<T, kPiece, kAtOnce>([&](int i) {
        const int own = lane + i * kLanes;
        const PatchPixel pixel = pixels[Min(own, kPixels - 1)];
        return Piece<T>{own < kPixels, IsInside(origin, pixel),
                        Rows::Swizzled(place + own * Rows::kRowBytes),
                        first + uint64_t{origin.index + pixel.index} * pitch};
      });
    }
  }

  // With an odd number of channels, no asynchronous copy is aligned. A thread then takes the same
  // vector of each of its pixels through its registers. A run must be contiguous in the array.
  __device__ __forceinline__ void Realign(unsigned lane, int place, int table, const Point& corner,
                                          int first_group, int first_channel) const {
    constexpr int kLanes = kProducers / (kGroups * kVectors), kCopies = CeilDiv(kPixels, kLanes);
    constexpr int kLongest = Min(kRun * kChannels, kVector);
    constexpr int kAtOnce = CeilDiv(kCopies, CeilDiv(kCopies, 32 / (kLongest / 2 + 2)));
    // A run may lie partly outside the array, so the last axis's field is compared apart.
    constexpr uint32_t kRunField = kRun > 1 ? (1u << Layout::kAlong[kAxes - 1].bits) - 1 : 0;
    const int vector = Peel<kVectors>(lane), group = Peel<kGroups>(lane);
    if (lane >= kLanes) return;

    const Origin origin = OriginAt(corner);
    const int element = first_channel + vector * kVector;
    const int count = first_group + group < groups ? kRun * channels - element : 0;
    const int run_start = corner.at[kAxes - 1] * Layout::kAlong[kAxes - 1].step - lows[kAxes - 1];
    const T* first = array.of[0] + ((first_group + group) * channels + element);
    place += Rows::Offset(group * kVectors + vector);
    const auto* pixels = reinterpret_cast<const PatchPixel*>(SharedMemory() + table);
#pragma unroll 1
    for (; lane < kPixels; lane += kAtOnce * kLanes) {
      Unaligned<kLongest, Layout::kEndsOdd> vectors[kAtOnce];
      Each<kAtOnce>([&](int i) {
        const PatchPixel pixel = pixels[Min<int>(lane + i * kLanes, kPixels - 1)];
        const uint32_t guards = (origin.above + pixel.fields) & (origin.below - pixel.fields);
        int begin = 0, end = ~guards & Layout::kGuards & ~kRunField ? 0 : count;
        if constexpr (kRun > 1) {
          const int start = run_start + int(pixel.fields & kRunField);
          begin = -Clamp(start, -kRun, 0) * kChannels - element;
          end = Min(end, Clamp(sizes[kAxes - 1] - start, 0, kRun) * kChannels - element);
        }
        const int64_t index = int(origin.index + pixel.index);
        vectors[i].Load(first + index * (groups * channels), begin, end);
      });
      Each<kAtOnce>([&](int i) {
        const int own = lane + i * kLanes;
        if (own >= kPixels) return;
        char* to = SharedMemory() + Rows::Swizzled(place + own * Rows::kRowBytes);
        *reinterpret_cast<Pack<uint32_t, 4>*>(to) = vectors[i].Aligned();
      });
    }
  }
};

}  // namespace jaxdnn::cuda
