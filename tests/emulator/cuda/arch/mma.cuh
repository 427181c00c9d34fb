// Stands in for the header of this name in cc, with the fragments that the PTX manual describes.

#pragma once

#include "cuda/arch/pack.cuh"
#include "cuda/fusion/functions.cuh"
#include "threads.h"

namespace jaxdnn::cuda {

template <bool kTransposed, int kCount>
void LoadFragments(const void* row, uint32_t (&f)[kCount]) {
  struct Offer {
    const uint16_t* row;
    uint32_t* f;
  } offer = {static_cast<const uint16_t*>(row), f};
  if (emulator::running % 32 < 8 * kCount) emulator::RequireShared(row, 16);
  emulator::Collectively(offer, [](Offer** offers) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int matrix = 0; matrix < kCount; ++matrix) {
        auto element = [&](int row, int column) -> uint32_t {
          if (kTransposed) std::swap(row, column);
          return offers[8 * matrix + row]->row[column];
        };
        const int row = lane / 4, column = lane % 4 * 2;
        offers[lane]->f[matrix] = element(row, column) | element(row, column + 1) << 16;
      }
    }
  });
}

template <typename T>
void MultiplyAdd(const uint32_t (&a)[4], const uint32_t* b, float (&sums)[4]) {
  struct Offer {
    const uint32_t *a, *b;
    float* sums;
  } offer = {a, b, sums};
  emulator::Collectively(offer, [](Offer** offers) {
    constexpr int kInWord = sizeof(T) == 1 ? 4 : 2;
    float left[16][8 * kInWord], right[8][8 * kInWord];
    auto unpack = [](uint32_t word, float* to) {
      if constexpr (std::is_same_v<T, float>) {
        to[0] = BitCast<float>(word & ~0x1fffu), to[1] = 0;
      } else if constexpr (sizeof(T) == 1) {
        for (int i = 0; i < 4; ++i) to[i] = FromFp8(word >> 8 * i);
      } else {
        for (int i = 0; i < 2; ++i) to[i] = BitCast<T>(static_cast<uint16_t>(word >> 16 * i));
      }
    };
    for (int lane = 0; lane < 32; ++lane) {
      const int row = lane / 4, depth = lane % 4 * kInWord;
      for (int i = 0; i < 4; ++i) {
        unpack(offers[lane]->a[i], &left[row + i % 2 * 8][depth + i / 2 * 4 * kInWord]);
      }
      for (int i = 0; i < 2; ++i) unpack(offers[lane]->b[i], &right[row][depth + 4 * kInWord * i]);
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
        for (int k = 0; k < 8 * kInWord; ++k) {
          offers[lane]->sums[i] += left[row][k] * right[column][k];
        }
      }
    }
  });
}

inline void RoundToTf32(uint32_t& bits) { bits = (bits + 0x1000) & ~0x1fffu; }

// The destination holds NaNs until the copy is awaited.
template <bool kShared = false, int kBytes = 16>
void CopyOrClearAsync(void* to, const void* from, bool present) {
  emulator::RequireShared(to, kBytes);
  emulator::Require(!present || reinterpret_cast<uintptr_t>(from) % kBytes == 0,
                    "a copy's source is misaligned");
  emulator::Copy copy = {to, {}, kBytes};
  if (present) std::memcpy(copy.bytes, from, kBytes);
  std::memset(to, -1, kBytes);
  emulator::threads[emulator::running].batches.back().push_back(copy);
}

}  // namespace jaxdnn::cuda
