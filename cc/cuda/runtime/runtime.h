// Host-side helpers round the CUDA runtime.

#pragma once

#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "common/call.h"

namespace jaxdnn::cuda {

// Throws with the call's name and CUDA's status text.
void Check(cudaError_t status, const char* call);

#define JAXDNN_CUDA(function, ...) ::jaxdnn::cuda::Check(function(__VA_ARGS__), #function)

inline cudaStream_t StreamOf(const Call& call) { return static_cast<cudaStream_t>(call.stream); }

constexpr int kPortableCluster = 8;

// What both the card and the code that it has loaded can do. The defaults suit every card.
struct Features {
  int cluster_blocks = 1;  // The most in one cluster.
};

// Throws unless the driver can run this build's code on the current device.
Features LoadedFeatures();

// Kernels choose by `features`. The compute capability is left out, so that none can go by that.
struct Device {
  int ordinal;
  std::string name;
  Features features;  // JAXDNN_GENERAL_KERNELS leaves the defaults, to test those paths.
  int multiprocessors;
  int shared_bytes;  // The most that one block can ask for.
  int l2_bytes;
};

// XLA makes its device current before it calls a handler.
const Device& CurrentDevice();

// The current device's own value of `make()`, which is made once and never destroyed. Each lambda
// has a type of its own, and so a table of its own.
template <typename Make>
auto& PerDevice(Make make) {
  static std::mutex mutex;
  static auto& values = *new std::map<int, decltype(make())*>;
  int ordinal;
  JAXDNN_CUDA(cudaGetDevice, &ordinal);
  std::lock_guard lock(mutex);
  auto*& value = values[ordinal];
  if (!value) value = new auto(make());
  return *value;
}

int AttributeOfCurrentDevice(cudaDeviceAttr attribute);

// Such as 86, for what concerns other libraries' code.
int ComputeCapability();

// Whether a cooperative launch is allowed wherever XLA may put it.
bool HasGridBarrier();

// Makes a device current outside a handler, and restores the caller's afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int ordinal) : ordinal_(ordinal) {
    JAXDNN_CUDA(cudaGetDevice, &previous_);
    JAXDNN_CUDA(cudaSetDevice, ordinal);
  }
  ~DeviceScope() {
    // A thread with no device reports 0, and setting that would make a context there.
    if (previous_ != ordinal_ && previous_ != 0) cudaSetDevice(previous_);
  }

 private:
  int ordinal_, previous_;
};

// While one lives, this thread may allocate and load code even if its stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  bool cooperative = false;  // All blocks are resident together, and may wait for each other.
  dim3 cluster = 1;
};

// The driver would otherwise put that off until the first launch.
void LoadKernel(const void* kernel);

void LaunchKernel(const void* kernel, const Grid& grid, void** arguments, cudaStream_t stream);

// Loads the kernels that a stage would launch for this call.
void LoadKernelsOf(Stage stage, Call call);

// XLA normally gives an operand and the result that overwrites it the same memory.
void CopyUnlessAliased(const Call& call, const Buffer& from, const Buffer& to);

// Fills a buffer, all its instances included, with one byte.
void Fill(const Call& call, const Buffer& buffer, int byte);

}  // namespace jaxdnn::cuda
