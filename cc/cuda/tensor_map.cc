#include "cuda/tensor_map.h"

#include "cuda/runtime.h"

namespace jaxdnn::cuda {

CUtensorMap MapMatrix(const void* data, int64_t rows, int64_t columns, int box_rows) {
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
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows)}, pitch = 2 * columns;
  const cuuint32_t box[] = {kPanelColumns, cuuint32_t(box_rows)}, steps[] = {1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes, &pitch, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  Require(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with status ", status);
  return map;
}

}  // namespace jaxdnn::cuda
