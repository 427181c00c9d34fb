#include "cudnn/library.h"

#include <dlfcn.h>

#include <map>

#include "cuda/runtime/runtime.h"

namespace jaxdnn::cudnn {
namespace {

void* Open() {
  // A machine can have several cuDNNs, whose parts must not mix: prefer the one in the process.
  void* library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD);
  if (!library) library = dlopen("libcudnn.so.9", RTLD_NOW);
  if (!library)
    Fail("cuDNN 9 could not be loaded (", dlerror(), "); install jax[cuda13] or jax[cuda12]");
  return library;
}

// A handle never changes its stream: cudnnSetStream records an event on the one that it leaves,
// which crashes the driver if another thread is capturing that. XLA draws its streams from a small
// pool.
struct DeviceHandles {
  std::mutex mutex;
  std::map<void*, cudnnHandle_t> by_stream;
};

DeviceHandles& OfCurrentDevice() {
  return cuda::PerDevice([] { return DeviceHandles(); });
}

}  // namespace

void* Symbol(const char* name) {
  static void* const library = Open();
  void* symbol = dlsym(library, name);
  Require(symbol, "this cuDNN has no ", name, "; upgrade JAX's CUDA packages");
  return symbol;
}

void Check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[512] = "";
  JAXDNN_CUDNN_FUNCTION(cudnnGetLastErrorString)(detail, sizeof(detail));
  Fail(call, " failed with ", JAXDNN_CUDNN_FUNCTION(cudnnGetErrorString)(status),
       *detail ? ": " : "", detail);
}

int64_t Version() { return JAXDNN_CUDNN_FUNCTION(cudnnGetVersion)(); }

cudnnDataType_t ToCudnn(DType type) {
  switch (type) {
    case DType::kF16:
      return CUDNN_DATA_HALF;
    case DType::kBF16:
      return CUDNN_DATA_BFLOAT16;
    case DType::kF32:
      return CUDNN_DATA_FLOAT;
    case DType::kF64:
      return CUDNN_DATA_DOUBLE;
    default:
      Fail("it takes floats, not ", NameOf(type));
  }
}

Handle::Handle(void* stream) {
  DeviceHandles& handles = OfCurrentDevice();
  lock_ = std::unique_lock(handles.mutex);
  if (!handles.by_stream.count(stream)) {
    const cuda::RelaxedCapture relaxed;
    JAXDNN_CUDNN(cudnnCreate, &handle_);
    JAXDNN_CUDNN(cudnnSetStream, handle_, static_cast<cudaStream_t>(stream));
    handles.by_stream[stream] = handle_;
  }
  handle_ = handles.by_stream[stream];
}

const void* Factor(DType type, bool one) {
  static constexpr float kFloats[] = {0, 1};
  static constexpr double kDoubles[] = {0, 1};
  if (type == DType::kF64) return &kDoubles[one];
  return &kFloats[one];
}

}  // namespace jaxdnn::cudnn
