// A costly epilogue gets warps of its own, the finishers, so that the consumers go on multiplying.
//
// The consumers leave their sums in a ring of two slots in shared memory. A finisher keeps to one
// vector of columns, so its values by channel and its sums stay in registers. It asks for the
// epilogue's tensors one slot ahead. jaxdnn/_ops/conv/implicit_gemm/finishers.py plans it.

#pragma once

#include "cuda/conv/implicit_gemm/results.cuh"

namespace jaxdnn::cuda {

// The ring starts at kFirst in shared memory. A slot has kSlotTiles of each consumer's row tiles.
template <int kFirst>
class Finishers {
  static constexpr int kThreads = 32 * Max(kFinisherWarps, 1), V = kTileColumns;
  static constexpr int kRowVectors = kBlockColumns / V, kLanes = kThreads / kRowVectors;
  static constexpr int kSlotRows = 16 * kSlotTiles * kWarpsDown, kPieces = kRowTiles / kSlotTiles;
  static constexpr int kSteps = CeilDiv(kSlotRows, kLanes);
  // A row is the first halves of its vectors, and then the second ones. With an odd pitch between
  // those, neither side meets a bank twice.
  static constexpr int kHalfRowBytes = 16 * (kRowVectors | 1);
  static constexpr int kSlotBytes = 2 * kSlotRows * kHalfRowBytes;
  static constexpr int kFirstTensor = kFirst + 2 * kSlotBytes;
  static constexpr int kFetched = Epilogue::kTensors + 2 * Epilogue::kWideTensors;  // Vectors.
  static constexpr int kFirstWord = kFirstTensor + kFetched * kSteps * kThreads * 16;
  static constexpr bool kFetches = kFetched > 0 || Epilogue::kReadsMask;

 public:
  static constexpr int kBytes =
      kFinisherWarps ? kFirstWord - kFirst + Epilogue::kReadsMask * kSteps * kThreads * 4 : 0;

  // For a consumer whose sums start at the row `top` and the tile `first_tile`.
  __device__ __forceinline__ void HandOver(const Sums& sums, int top, int first_tile) {
    const unsigned lane = threadIdx.x % 32;
    const int own = (2 * top + lane / 2) * kHalfRowBytes + 16 * first_tile + lane % 2 * 8;
    Each<kPieces>([&](int piece) {
      const int slot = ring_.Reserve();
      Each<2 * kSlotTiles>([&](int half) {
        const int row = half / 2 * kRowTileStep + half % 2 * 8;
        Each<kWarpTiles>([&](int j) {
          const float* pair = sums[piece * kSlotTiles + half / 2][j] + half % 2 * 2;
          char* to = Slot(slot) + own + 2 * row * kHalfRowBytes + 16 * j;
          *reinterpret_cast<Pack<float, 2>*>(to) = {pair[0], pair[1]};
        });
      });
      Ring::Fill<false>(slot, 0);
    });
  }

  __device__ __forceinline__ void Run(const Parameters& p, Part part, unsigned thread) {
    const unsigned vector = thread % kRowVectors, lane = thread / kRowVectors;
    const int group = part.group + vector / kGroupTiles;
    const int column = part.column + vector % kGroupTiles * V;
    const bool exists = lane < kLanes && group < p.source.groups && column < p.channels;
    const unsigned channel = exists ? group * p.channels + column : 0;
    const Section section = p.epilogue.Find(channel);
    const Epilogue& epilogue = p.epilogue.of[section.number];
    const unsigned pitch = section.width, within = channel - section.start;
    const auto channels =
        epilogue.LoadChannels<V>(channel, int64_t{OwnSample()} * (p.source.groups * p.channels));
    auto* tensors = reinterpret_cast<Pack<Result, V>*>(SharedMemory() + kFirstTensor) + thread;
    auto* halves =
        reinterpret_cast<Pack<float, 4>*>(tensors + Epilogue::kTensors * kSteps * kThreads);
    // The mask comes in words, the least that can be copied.
    auto* words = reinterpret_cast<uint32_t*>(SharedMemory() + kFirstWord) + thread;
    const auto* mask = reinterpret_cast<const uint32_t*>(epilogue.mask);

    Piece next(p);
    int pixels[kSteps];  // Those of this thread's rows in the coming slot.
    auto at = [&](int step) { return uint64_t{unsigned(pixels[step])} * pitch + within; };
    auto fetch = [&](int step) {
      const int row = lane + step * kLanes;
      pixels[step] = PixelOf(p, next.corner, next.phase, next.number * kSlotRows + row);
      if (!exists || row >= kSlotRows || next.tile >= p.tiles) pixels[step] = kNoPixel;
      Each<Epilogue::kTensors>([&](int k) {
        if (pixels[step] == kNoPixel) return;
        CopyAsync(tensors + (k * kSteps + step) * kThreads,
                  Packs<V>(epilogue.tensors[k] + at(step)));
      });
      Each<2 * Epilogue::kWideTensors>([&](int k) {
        if (pixels[step] == kNoPixel) return;
        CopyAsync(halves + (k * kSteps + step) * kThreads,
                  Packs<4>(epilogue.wide[k / 2] + at(step)) + k % 2);
      });
      if (Epilogue::kReadsMask && pixels[step] != kNoPixel) {
        CopyAsync(words + step * kThreads, mask + at(step) / 32);
      }
      if constexpr (kFetches) EndCopyBatch();
    };
    float totals[Room(Epilogue::kSums)][V] = {};
    auto finish = [&](int step, const char* row) {
      float values[V];
      Each<2>([&](int half) {
        const auto four = *reinterpret_cast<const Pack<float, 4>*>(row + half * kHalfRowBytes);
        Each<4>([&](int i) { values[4 * half + i] = four.parts[i]; });
      });
      Epilogue::Inputs<V> inputs = {};
      Each<Epilogue::kTensors>(
          [&](int k) { inputs.tensors[k] = tensors[(k * kSteps + step) * kThreads]; });
      Each<2 * Epilogue::kWideTensors>([&](int k) {
        const Pack<float, 4> four = halves[(k * kSteps + step) * kThreads];
        Each<4>([&](int i) { inputs.wide[k / 2].parts[k % 2 * 4 + i] = four.parts[i]; });
      });
      if (Epilogue::kReadsMask) inputs.bits = words[step * kThreads] >> at(step) % 32;
      const auto outputs = Epilogue::Apply(values, inputs, channels);
      epilogue.Write(at(step), outputs);
      Each<Epilogue::kSums * V>(
          [&](int i) { totals[i / V][i % V] += outputs.terms[i / V][i % V]; });
    };

    Each<kSteps>(fetch);
#pragma unroll 1
    while (next.tile < p.tiles) {
      next.Advance(p);
      const int slot = ring_.Take();
      const char* first_row = Slot(slot) + 2 * lane * kHalfRowBytes + 16 * vector;
      Each<kSteps>([&](int step) {
        if constexpr (kFetches) AwaitCopies<kSteps - 1>();
        if (pixels[step] != kNoPixel) finish(step, first_row + 2 * step * kLanes * kHalfRowBytes);
        fetch(step);
      });
      Ring::Free(slot);
    }

    if constexpr (Epilogue::kSums > 0) {
      SyncWarps(1, kFinisherWarps);
      Each<Epilogue::kSums>([&](int k) {
        float* row = TableOfSums() + k * kLanes * kBlockColumns;
        if (lane < kLanes) *Packs<V>(row + thread * V) = Pack<float, V>::From(totals[k]);
      });
      SyncWarps(1, kFinisherWarps);
      StoreTableOfSums<Epilogue::kSums, kLanes, kThreads>(p, part, thread);
    }
  }

 private:
  // What goes into one slot.
  struct Piece {
    int tile = blockIdx.y, phase = 0, number = 0;
    Point corner;

    __device__ explicit Piece(const Parameters& p) : corner(CornerOf(p, tile)) {}

    __device__ __forceinline__ void Advance(const Parameters& p) {
      if (++number < kPieces) return;
      number = 0;
      if (++phase < kPhases) return;
      phase = 0, tile += gridDim.y;
      corner = CornerOf(p, tile);
    }
  };

  static __device__ __forceinline__ char* Slot(int slot) {
    return SharedMemory() + kFirst + (slot - kFirstOnwardSlot) * kSlotBytes;
  }

  Ring ring_{kFirstOnwardSlot, kFirstOnwardSlot + 2};
};

}  // namespace jaxdnn::cuda
