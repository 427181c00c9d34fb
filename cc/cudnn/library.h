// cuDNN, opened at run time, and its handles.

#pragma once

#include <cudnn.h>

#include <mutex>

#include "common/call.h"

namespace jaxdnn::cudnn {

// Looks a function up in the cuDNN that JAX has loaded.
void* Symbol(const char* name);

// Throws with the call's name and cuDNN's status text.
void Check(cudnnStatus_t status, const char* call);

#define JAXDNN_CUDNN_FUNCTION(function)                             \
  [] {                                                              \
    static void* const symbol = ::jaxdnn::cudnn::Symbol(#function); \
    return reinterpret_cast<decltype(&function)>(symbol);           \
  }()

#define JAXDNN_CUDNN(function, ...) \
  ::jaxdnn::cudnn::Check(JAXDNN_CUDNN_FUNCTION(function)(__VA_ARGS__), #function)

int64_t Version();

cudnnDataType_t ToCudnn(DType type);

// Borrows a stream's handle. One thread at a time has any of a device's, since they share plans.
class Handle {
 public:
  explicit Handle(void* stream);
  operator cudnnHandle_t() const { return handle_; }

 private:
  std::unique_lock<std::mutex> lock_;
  cudnnHandle_t handle_;
};

// A scaling factor as cuDNN wants it: a double for float64 tensors, and otherwise a float.
const void* Factor(DType type, bool one);

}  // namespace jaxdnn::cudnn
