// Descriptors for cuDNN's legacy API.

#pragma once

#include <climits>

#include "cudnn/library.h"

namespace jaxdnn::cudnn {

template <typename Raw>
class Owned {
 public:
  Owned(cudnnStatus_t (*create)(Raw*), cudnnStatus_t (*destroy)(Raw)) : destroy_(destroy) {
    Check(create(&raw_), "creating a descriptor");
  }
  Owned(const Owned&) = delete;
  ~Owned() { destroy_(raw_); }
  operator Raw() const { return raw_; }

 private:
  Raw raw_;
  cudnnStatus_t (*destroy_)(Raw);
};

#define JAXDNN_LEGACY_DESCRIPTOR(kind)                        \
  Owned(JAXDNN_CUDNN_FUNCTION(cudnnCreate##kind##Descriptor), \
        JAXDNN_CUDNN_FUNCTION(cudnnDestroy##kind##Descriptor))

// `shape` is (N, C, ...) with at least four axes, whatever the order in memory.
struct LegacyTensor : Owned<cudnnTensorDescriptor_t> {
  LegacyTensor(DType type, const Shape& shape, cudnnTensorFormat_t order = CUDNN_TENSOR_NHWC)
      : JAXDNN_LEGACY_DESCRIPTOR(Tensor) {
    Require(Product(shape) <= INT_MAX, "cuDNN takes fewer than 2^31 elements here");
    const std::vector<int> sizes(shape.begin(), shape.end());
    JAXDNN_CUDNN(cudnnSetTensorNdDescriptorEx, *this, order, ToCudnn(type), sizes.size(),
                 sizes.data());
  }
};

// A buffer of the same type and shape as `like`.
inline void* DataLike(const Call& call, std::string_view name, const Buffer& like) {
  return call.Data<void>(name, like.type, like.shape);
}

}  // namespace jaxdnn::cudnn
