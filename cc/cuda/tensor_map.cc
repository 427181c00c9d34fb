#include "cuda/tensor_map.h"

#include "cuda/runtime.h"

namespace jaxdnn::cuda {
namespace {

// The axes run from the fastest to the slowest.
template <int kRank>
CUtensorMap Map(const void* data, const int64_t (&shape)[kRank], const int (&box_shape)[kRank]) {
  // The driver's library is not linked, so that the module loads without one.
  static const auto encode = [] {
    void* function = nullptr;
    JAXDNN_CUDA(cudaGetDriverEntryPointByVersion, "cuTensorMapEncodeTiled", &function, 12000,
                cudaEnableDefault, nullptr);
    Require(function, "the driver has no cuTensorMapEncodeTiled; update it");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  CUtensorMap map = {};
  if (!data) return map;
  cuuint64_t sizes[kRank], pitches[kRank];
  cuuint32_t box[kRank], steps[kRank];
  for (int i = 0; i < kRank; ++i) {
    sizes[i] = shape[i], pitches[i] = shape[i] * (i ? pitches[i - 1] : 2);
    box[i] = box_shape[i], steps[i] = 1;
  }
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data), sizes, pitches,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  Require(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with status ", status);
  return map;
}

}  // namespace

CUtensorMap MapMatrix(const void* data, int64_t rows, int64_t columns, int box_rows) {
  return Map<2>(data, {columns, rows}, {kPanelColumns, box_rows});
}

CUtensorMap MapImages(const void* data, const Shape& shape, int box_height, int box_width) {
  return Map<4>(data, {shape[4], shape[3], shape[2], shape[0]},
                {kPanelColumns, box_width, box_height, 1});
}

}  // namespace jaxdnn::cuda
