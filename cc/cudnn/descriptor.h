// An owning wrapper round a descriptor of cuDNN's backend API.

#pragma once

#include <memory>

#include "cudnn/library.h"

namespace jaxdnn::cudnn {

class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) : state_(std::make_shared<State>()) {
    JAXDNN_CUDNN(cudnnBackendCreateDescriptor, type, &state_->raw);
  }

  cudnnBackendDescriptor_t raw() const { return state_->raw; }

  template <typename T>
  Descriptor& Set(Name name, Type type, const T& value) {
    JAXDNN_CUDNN(cudnnBackendSetAttribute, raw(), name, type, 1, &value);
    return *this;
  }

  template <typename T>
  Descriptor& Set(Name name, Type type, const std::vector<T>& values) {
    JAXDNN_CUDNN(cudnnBackendSetAttribute, raw(), name, type, values.size(), values.data());
    return *this;
  }

  Descriptor& Set(Name name, int64_t value) { return Set(name, CUDNN_TYPE_INT64, value); }
  Descriptor& Set(Name name, const Shape& values) { return Set(name, CUDNN_TYPE_INT64, values); }

  Descriptor& Link(Name name, const std::vector<Descriptor>& parts) {
    for (const Descriptor& part : parts) Keep(part);
    return Set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, Raw(parts));
  }
  Descriptor& Link(Name name, const Descriptor& part) { return Link(name, std::vector{part}); }

  // cuDNN may refer back to the descriptors that this one was made from.
  void Keep(const Descriptor& part) { state_->parts.push_back(part.state_); }

  Descriptor& Finalize() {
    JAXDNN_CUDNN(cudnnBackendFinalize, raw());
    return *this;
  }

  template <typename T>
  std::vector<T> Get(Name name, Type type, int64_t most) const {
    std::vector<T> values(most);
    int64_t count = 0;
    JAXDNN_CUDNN(cudnnBackendGetAttribute, raw(), name, type, most, &count, values.data());
    values.resize(std::min(count, most));
    return values;
  }

  int64_t GetInteger(Name name) const { return Get<int64_t>(name, CUDNN_TYPE_INT64, 1).at(0); }

  std::vector<Descriptor> GetParts(Name name, cudnnBackendDescriptorType_t type,
                                   int64_t most) const {
    std::vector<Descriptor> parts;
    for (int64_t i = 0; i < most; ++i) parts.emplace_back(type);
    int64_t count = 0;
    JAXDNN_CUDNN(cudnnBackendGetAttribute, raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &count,
                 Raw(parts).data());
    parts.erase(parts.begin() + std::min(count, most), parts.end());
    return parts;
  }

  int64_t CountParts(Name name) const {
    int64_t count = 0;
    JAXDNN_CUDNN(cudnnBackendGetAttribute, raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count,
                 nullptr);
    return count;
  }

 private:
  struct State {
    cudnnBackendDescriptor_t raw = nullptr;
    std::vector<std::shared_ptr<State>> parts;
    ~State() {
      if (raw) JAXDNN_CUDNN_FUNCTION(cudnnBackendDestroyDescriptor)(raw);
    }
  };

  static std::vector<cudnnBackendDescriptor_t> Raw(const std::vector<Descriptor>& parts) {
    std::vector<cudnnBackendDescriptor_t> raws;
    for (const Descriptor& part : parts) raws.push_back(part.raw());
    return raws;
  }

  std::shared_ptr<State> state_;
};

}  // namespace jaxdnn::cudnn
