#pragma once

#include <cuda.h>

#include "common/call.h"

namespace jaxdnn::cuda {

constexpr int kPanelColumns = 64;

// Describes a matrix of 16-bit elements to Hopper's copy engine, which then moves `box_rows` rows
// of a panel (hopper.cuh) at a time, and reads zeros beyond the edges. Null gives an unusable map.
CUtensorMap MapMatrix(const void* data, int64_t rows, int64_t columns, int box_rows);

// The same for (batch, 1, height, width, channels). Each pixel of a box is a row of the panel.
CUtensorMap MapImages(const void* data, const Shape& shape, int box_height, int box_width);

}  // namespace jaxdnn::cuda
