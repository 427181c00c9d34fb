#include "cuda/runtime.h"

namespace jaxdnn::cuda {
namespace {

__global__ void EmptyKernel() {}

}  // namespace

void RequireLoadableCode() {
  cudaFuncAttributes attributes;
  JAXDNN_CUDA(cudaFuncGetAttributes, &attributes, EmptyKernel);
}

}  // namespace jaxdnn::cuda
