#include "cuda/runtime/runtime.h"

#include <cstdlib>

namespace jaxdnn::cuda {

namespace {

const char* Cure(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return ". This build has no code for the card: reinstall jaxdnn on this machine, or with "
             "JAXDNN_CUDA_ARCHITECTURES set";
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      return ". Update NVIDIA's driver to one for the CUDA that built jaxdnn. For a driver before "
             "580, build jaxdnn with nvcc 12.8 or 12.9";
    case cudaErrorMemoryAllocation:
      return ". Leave more of the GPU's memory free, with a lower XLA_PYTHON_CLIENT_MEM_FRACTION";
    default:
      return "";
  }
}

}  // namespace

void Check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next caller would see it too.
  Fail(call, " failed with ", cudaGetErrorName(status), ": ", cudaGetErrorString(status),
       Cure(status));
}

const Device& CurrentDevice() {
  return PerDevice([] {
    int ordinal;
    cudaDeviceProp properties;
    JAXDNN_CUDA(cudaGetDevice, &ordinal);
    JAXDNN_CUDA(cudaGetDeviceProperties, &properties, ordinal);
    const RelaxedCapture relaxed;
    const Features loaded = LoadedFeatures();
    return Device{ordinal,
                  properties.name,
                  std::getenv("JAXDNN_GENERAL_KERNELS") ? Features() : loaded,
                  properties.multiProcessorCount,
                  static_cast<int>(properties.sharedMemPerBlockOptin),
                  properties.l2CacheSize};
  });
}

int AttributeOfCurrentDevice(cudaDeviceAttr attribute) {
  int value;
  JAXDNN_CUDA(cudaDeviceGetAttribute, &value, attribute, CurrentDevice().ordinal);
  return value;
}

int ComputeCapability() {
  return 10 * AttributeOfCurrentDevice(cudaDevAttrComputeCapabilityMajor) +
         AttributeOfCurrentDevice(cudaDevAttrComputeCapabilityMinor);
}

// Under MPS it is not allowed in a conditional graph's body, where XLA puts lax.cond's branches.
bool HasGridBarrier() {
  int under_mps = 0;
  if (cudaDeviceGetAttribute(&under_mps, cudaDevAttrMpsEnabled, CurrentDevice().ordinal)) {
    cudaGetLastError();  // A driver before CUDA 12.3 does not know that attribute.
  }
  return !under_mps && AttributeOfCurrentDevice(cudaDevAttrCooperativeLaunch);
}

void LoadKernel(const void* kernel) {
  cudaFuncAttributes attributes;
  JAXDNN_CUDA(cudaFuncGetAttributes, &attributes, kernel);
}

void LaunchKernel(const void* kernel, const Grid& grid, void** arguments, cudaStream_t stream) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  if (grid.shared_bytes > 48 * 1024) {
    // Always the same limit, since another thread may be about to launch this kernel.
    JAXDNN_CUDA(cudaFuncSetAttribute, kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                CurrentDevice().shared_bytes);
  }
  const bool clustered = grid.cluster.x * grid.cluster.y * grid.cluster.z > 1;
  cudaLaunchAttribute attribute = {};
  if (grid.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else if (clustered) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {grid.cluster.x, grid.cluster.y, grid.cluster.z};
  }
  const cudaLaunchConfig_t config = {
      grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
      stream,      &attribute,   grid.cooperative || clustered};
  JAXDNN_CUDA(cudaLaunchKernelExC, &config, kernel, arguments);
}

void LoadKernelsOf(Stage stage, Call call) {
  call.only_loads = true;
  stage(call);
}

void CopyUnlessAliased(const Call& call, const Buffer& from, const Buffer& to) {
  if (call.only_loads || from.data == to.data) return;
  JAXDNN_CUDA(cudaMemcpyAsync, to.data, from.data, call.instances * to.bytes(),
              cudaMemcpyDeviceToDevice, StreamOf(call));
}

void Fill(const Call& call, const Buffer& buffer, int byte) {
  if (const int64_t bytes = call.instances * buffer.bytes(); bytes && !call.only_loads) {
    JAXDNN_CUDA(cudaMemsetAsync, buffer.data, byte, bytes, StreamOf(call));
  }
}

}  // namespace jaxdnn::cuda
