#include "common/call.h"

#include <algorithm>
#include <numeric>

namespace jaxdnn {
namespace {

struct TypeInfo {
  std::string_view name;
  int size;
};

// In DType's order.
constexpr TypeInfo kTypes[] = {{"an unsupported type", 0},
                               {"bool", 1},
                               {"uint8", 1},
                               {"int32", 4},
                               {"float16", 2},
                               {"bfloat16", 2},
                               {"float32", 4},
                               {"float64", 8}};

}  // namespace

int SizeOf(DType type) { return kTypes[static_cast<int>(type)].size; }

std::string_view NameOf(DType type) { return kTypes[static_cast<int>(type)].name; }

DType ParseDType(std::string_view name) {
  for (size_t i = 0; i < std::size(kTypes); ++i) {
    if (kTypes[i].name == name) return static_cast<DType>(i);
  }
  return DType::kOther;
}

int64_t Product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string ToString(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ",") + std::to_string(size);
  return "[" + text + "]";
}

const Buffer* Call::Find(std::string_view name) const {
  for (const Buffer& buffer : buffers) {
    if (buffer.name == name) return &buffer;
  }
  return nullptr;
}

const Buffer& Call::Get(std::string_view name) const {
  const Buffer* buffer = Find(name);
  Require(buffer, "the buffer ", name, " is missing");
  return *buffer;
}

const Buffer& Call::Get(std::string_view name, size_t rank) const {
  const Buffer& buffer = Get(name);
  Require(buffer.shape.size() == rank, name, " has ", buffer.shape.size(), " axes, not ", rank);
  return buffer;
}

const Buffer& Call::Get(std::string_view name, DType type, const Shape& shape) const {
  const Buffer& buffer = Get(name);
  if (buffer.type != type || buffer.shape != shape) {
    Fail(name, " is ", NameOf(buffer.type), ToString(buffer.shape), ", not ", NameOf(type),
         ToString(shape));
  }
  return buffer;
}

const Attribute& Call::Lookup(std::string_view name) const {
  for (const Attribute& attribute : attributes) {
    if (attribute.name == name) return attribute;
  }
  Fail("the attribute ", name, " is missing");
}

const Shape& Call::Integers(std::string_view name, size_t count) const {
  const Shape& values = Lookup(name).integers;
  Require(values.size() == count, "the attribute ", name, " must hold ", count, " integers");
  return values;
}

bool Call::Flag(std::string_view name) const {
  const auto named = [&](const Attribute& attribute) { return attribute.name == name; };
  return std::any_of(attributes.begin(), attributes.end(), named) && Integer(name);
}

bool Call::Aligned() const {
  return std::all_of(buffers.begin(), buffers.end(), [](const Buffer& buffer) {
    return reinterpret_cast<uintptr_t>(buffer.data) % 16 == 0;
  });
}

}  // namespace jaxdnn
