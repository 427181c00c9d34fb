// Timing work on a call's stream.

#pragma once

#include "cuda/runtime.h"

namespace jaxdnn::cuda {

// Data changes power draw and so speed, which makes zeros unfit for timing.
void FillWithNoise(const Call& call, const Buffer& buffer);

// The device time of `enqueue`. It is measured with more care if it could beat `rival`.
float Microseconds(const Call& call, float rival, const std::function<void()>& enqueue);

}  // namespace jaxdnn::cuda
