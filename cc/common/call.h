// What a handler is given: named buffers and attributes, free of XLA's headers.
//
// Every buffer but the workspace starts with the same instance axes, which come from vmap and from
// sharding. Instances are independent problems. Partitioning shrinks only those axes.

#pragma once

#include <cstdint>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace jaxdnn {

using Shape = std::vector<int64_t>;

// A digest of the native sources.
int64_t BuildId();

// Handlers throw; the error reaches Python with the target's name in front.
template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw std::runtime_error(text.str());
}

template <typename... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) Fail(parts...);
}

enum class DType { kOther, kBool, kU8, kI32, kF16, kBF16, kF32, kF64 };

int SizeOf(DType type);
DType ParseDType(std::string_view name);
std::string_view NameOf(DType type);
// The type that sums and statistics of `type` are kept in.
inline DType Widen(DType type) { return type == DType::kF64 ? type : DType::kF32; }

int64_t Product(const Shape& shape);
std::string ToString(const Shape& shape);

struct Buffer {
  std::string_view name;
  DType type;
  Shape shape;  // Of one instance.
  void* data;

  int64_t size() const { return Product(shape); }
  int64_t bytes() const { return size() * SizeOf(type); }
  void* instance(int64_t index) const { return static_cast<char*>(data) + index * bytes(); }
};

struct Attribute {
  std::string_view name;
  Shape integers;
  double real = 0;
  std::string_view text = {};
};

class Call {
 public:
  std::vector<Buffer> buffers;
  std::vector<Attribute> attributes;
  int64_t instances = 1;
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
  void* stream = nullptr;
  bool only_loads = false;  // Whether to load the kernels that would run, and enqueue nothing.

  // XLA's pool, on the CPU.
  std::function<void(std::function<void()>)> schedule;
  int64_t threads = 1;

  const Buffer* Find(std::string_view name) const;
  bool Has(std::string_view name) const { return Find(name) != nullptr; }
  const Buffer& Get(std::string_view name) const;
  const Buffer& Get(std::string_view name, size_t rank) const;
  const Buffer& Get(std::string_view name, DType type, const Shape& shape) const;

  // The data of a buffer that must have this type and shape.
  template <typename T>
  T* Data(std::string_view name, DType type, const Shape& shape) const {
    return static_cast<T*>(Get(name, type, shape).data);
  }
  template <typename T>
  T* Optional(std::string_view name, DType type, const Shape& shape) const {
    return Has(name) ? Data<T>(name, type, shape) : nullptr;
  }

  const Shape& Integers(std::string_view name) const { return Lookup(name).integers; }
  const Shape& Integers(std::string_view name, size_t count) const;
  int64_t Integer(std::string_view name) const { return Integers(name, 1)[0]; }
  bool Flag(std::string_view name) const;  // False if the attribute is absent.
  double Real(std::string_view name) const { return Lookup(name).real; }
  std::string_view Text(std::string_view name) const { return Lookup(name).text; }

  // Whether every buffer can be accessed 16 bytes at a time.
  bool Aligned() const;

 private:
  const Attribute& Lookup(std::string_view name) const;
};

using Stage = void (*)(const Call&);

}  // namespace jaxdnn
