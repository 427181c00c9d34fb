// Picks and launches a kernel that is built ahead of time.

#pragma once

#include "cuda/arch/intrinsics.cuh"
#include "cuda/arch/pack.cuh"
#include "cuda/runtime/runtime.h"

namespace jaxdnn::cuda {

template <typename... Parameters>
void Launch(const Call& call, void (*kernel)(Parameters...), const Grid& grid,
            std::decay_t<Parameters>... arguments) {
  if (call.only_loads) return LoadKernel(reinterpret_cast<const void*>(kernel));
  void* pointers[] = {&arguments...};
  LaunchKernel(reinterpret_cast<const void*>(kernel), grid, pointers, StreamOf(call));
}

template <typename F>
void DispatchFloat(DType type, F f) {
  switch (type) {
    case DType::kF16:
      return f(Tag<__half>());
    case DType::kBF16:
      return f(Tag<__nv_bfloat16>());
    case DType::kF32:
      return f(Tag<float>());
    case DType::kF64:
      return f(Tag<double>());
    default:
      Fail("it takes floats, not ", NameOf(type));
  }
}

template <typename T, int kWidth>
struct Vector {
  using Type = T;
  static constexpr int V = kWidth;
};

// Calls f(Vector<T, V>), where V fills 16 bytes if rows of `length` allow that, and is otherwise 1.
template <typename F>
void DispatchVector(const Call& call, DType type, int64_t length, F f) {
  DispatchFloat(type, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    constexpr int kFull = 16 / sizeof(T);
    length % kFull == 0 && call.Aligned() ? f(Vector<T, kFull>()) : f(Vector<T, 1>());
  });
}

}  // namespace jaxdnn::cuda
