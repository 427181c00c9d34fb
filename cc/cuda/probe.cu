// Asks the driver which of this build's code it has loaded. A card may run code that was compiled
// for an older one, and then lacks its own features.

#include "cuda/hopper.cuh"

namespace jaxdnn::cuda {
namespace {

// The host can read a launch bound without running anything, even during a stream capture.
constexpr int kBoundWithWgmma = 64;
#ifdef JAXDNN_COMPILING_HOPPER
constexpr int kBound = kBoundWithWgmma;
#else
constexpr int kBound = 32;
#endif

__global__ void __launch_bounds__(kBound) ProbeKernel() {}

}  // namespace

Features LoadedFeatures() {
  cudaFuncAttributes attributes;
  JAXDNN_CUDA(cudaFuncGetAttributes, &attributes, ProbeKernel);
  Features features;
  features.wgmma = attributes.maxThreadsPerBlock == kBoundWithWgmma;
  if (attributes.ptxVersion >= 90) {
    // A slice of a card may allow smaller clusters than the whole.
    const cudaLaunchConfig_t config = {kPortableCluster, 32};
    JAXDNN_CUDA(cudaOccupancyMaxPotentialClusterSize, &features.cluster_blocks, ProbeKernel,
                &config);
    features.cluster_blocks = Clamp(features.cluster_blocks, 1, kPortableCluster);
  }
  return features;
}

}  // namespace jaxdnn::cuda
