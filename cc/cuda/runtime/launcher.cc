#include "cuda/runtime/launcher.h"

#include <cuda.h>

#include <cstring>

#include "cuda/runtime/runtime.h"

namespace jaxdnn::cuda {
namespace {

// The attribute launch<i>.
struct Configuration {
  int64_t key;  // A digest of source<i>.
  int64_t blocks[3], threads[3], cluster[3];
  int64_t shared_bytes, cooperative;
};

// A field of the kernel's parameters that is known only now. The attribute bindings<i> lists them.
struct Binding {
  enum Kind : int64_t { kAddress, kTensorMap, kInstances };
  static constexpr int64_t kWorkspace = -1;

  Kind kind;
  int64_t offset;  // In the parameters.
  int64_t buffer;  // Its place among the planned ones, or kWorkspace.
  // A tensor map's axes, from the fastest to the slowest.
  static constexpr int kMostAxes = 5;
  int64_t rank, sizes[kMostAxes], box[kMostAxes], steps[kMostAxes];
};

template <typename Record>
std::vector<Record> Records(const Call& call, const std::string& name) {
  const Shape& integers = call.Integers(name);
  const size_t bytes = integers.size() * sizeof(int64_t);
  Require(bytes > 0 && bytes % sizeof(Record) == 0, "the attribute ", name, " is malformed");
  std::vector<Record> records(bytes / sizeof(Record));
  std::memcpy(records.data(), integers.data(), bytes);
  return records;
}

// Takes the first word off `text`.
std::string_view NextWord(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  return word;
}

using Buffers = std::vector<const Buffer*>;

// The kernels trust their parameters, so the buffers must be those that they were planned for.
Buffers PlannedBuffers(const Call& call) {
  Buffers buffers;
  std::string_view words = call.Text("names_and_types");
  for (const int64_t size : call.Integers("sizes")) {
    const Buffer& buffer = call.Get(NextWord(words));
    const std::string_view type = NextWord(words);
    Require(NameOf(buffer.type) == type && buffer.size() == size, buffer.name, " is ",
            NameOf(buffer.type), ToString(buffer.shape), ", not ", size, " of ", type);
    buffers.push_back(&buffer);
  }
  Require(call.workspace_bytes >= call.Integer("workspace_bytes"), "the workspace is too small");
  return buffers;
}

const void* Kernel(const Call& call, int index, int64_t key, Compiler compile) {
  struct Loaded {
    std::mutex mutex;
    std::map<int64_t, cudaKernel_t> kernels;
  };
  Loaded& loaded = PerDevice([] { return Loaded(); });
  {
    std::lock_guard lock(loaded.mutex);
    if (auto found = loaded.kernels.find(key); found != loaded.kernels.end()) return found->second;
  }
  // The compiler takes Python's lock, so no other may be held meanwhile.
  const std::string cubin =
      compile(call.Text("source" + std::to_string(index)), ComputeCapability());
  const RelaxedCapture relaxed;
  cudaLibrary_t library;
  cudaKernel_t kernel;
  JAXDNN_CUDA(cudaLibraryLoadData, &library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr,
              0);
  JAXDNN_CUDA(cudaLibraryEnumerateKernels, &kernel, 1, library);
  LoadKernel(kernel);
  std::lock_guard lock(loaded.mutex);
  return loaded.kernels.emplace(key, kernel).first->second;
}

// A box's rows are swizzled over their own width, as in arch/panels.cuh.
CUtensorMapSwizzle SwizzleOf(int64_t row_bytes) {
  if (row_bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  if (row_bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
  return row_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

// TMA rounds float32 to TF32 as it copies. The tensor cores would only cut the low bits off.
CUtensorMap EncodeTensorMap(void* data, DType type, const Binding& binding) {
  // The driver's library is not linked, so that the module loads without one.
  static const auto encode = [] {
    void* function = nullptr;
    JAXDNN_CUDA(cudaGetDriverEntryPointByVersion, "cuTensorMapEncodeTiled", &function, 12000,
                cudaEnableDefault, nullptr);
    Require(function, "the driver has no cuTensorMapEncodeTiled; update it");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  Require(binding.rank > 0 && binding.rank <= Binding::kMostAxes, "a tensor map is malformed");
  cuuint64_t sizes[Binding::kMostAxes], pitches[Binding::kMostAxes];
  cuuint32_t box[Binding::kMostAxes], steps[Binding::kMostAxes];
  for (int i = 0; i < binding.rank; ++i) {
    sizes[i] = binding.sizes[i];
    pitches[i] = sizes[i] * (i ? pitches[i - 1] : SizeOf(type));
    box[i] = binding.box[i] * binding.steps[i];
    steps[i] = binding.steps[i];
  }
  const auto element = type == DType::kF32  ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                       : type == DType::kU8 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                            : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult status =
      encode(&map, element, binding.rank, data, sizes, pitches, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, SwizzleOf(box[0] * SizeOf(type)),
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  Require(status == CUDA_SUCCESS, "cuTensorMapEncodeTiled failed with status ", status);
  return map;
}

template <typename Value>
void Put(Shape& parameters, int64_t offset, const Value& value) {
  Require(offset >= 0 && offset + sizeof(value) <= parameters.size() * sizeof(int64_t),
          "a binding lies outside the parameters");
  std::memcpy(reinterpret_cast<char*>(parameters.data()) + offset, &value, sizeof(value));
}

void Bind(const Call& call, const Buffers& buffers, const Binding& binding, int64_t instance,
          Shape& parameters) {
  if (binding.kind == Binding::kInstances) return Put(parameters, binding.offset, call.instances);
  void* data = binding.buffer == Binding::kWorkspace
                   ? call.workspace
                   : buffers.at(binding.buffer)->instance(instance);
  if (binding.kind == Binding::kAddress) return Put(parameters, binding.offset, data);
  Put(parameters, binding.offset, EncodeTensorMap(data, buffers.at(binding.buffer)->type, binding));
}

Configuration ConfigurationOf(const Call& call, int index) {
  return Records<Configuration>(call, "launch" + std::to_string(index))[0];
}

void LaunchOne(const Call& call, const Buffers& buffers, int index, int64_t instance,
               Compiler compile) {
  const std::string number = std::to_string(index);
  const Configuration c = ConfigurationOf(call, index);
  Shape parameters = call.Integers("parameters" + number);
  for (const Binding& binding : Records<Binding>(call, "bindings" + number)) {
    Bind(call, buffers, binding, instance, parameters);
  }
  auto three = [](const int64_t* sizes) { return dim3(sizes[0], sizes[1], sizes[2]); };
  const Grid grid = {three(c.blocks), three(c.threads), static_cast<int>(c.shared_bytes),
                     c.cooperative != 0, three(c.cluster)};
  void* arguments[] = {parameters.data()};
  LaunchKernel(Kernel(call, index, c.key, compile), grid, arguments, StreamOf(call));
}

}  // namespace

void LoadVariants(const Call& call, Compiler compile) {
  for (int i = 0; i < call.Integer("launches"); ++i) {
    Kernel(call, i, ConfigurationOf(call, i).key, compile);
  }
}

void LaunchVariants(const Call& call, Compiler compile) {
  const Buffers buffers = PlannedBuffers(call);
  Require(call.Aligned(), "it takes buffers that are aligned to 16 bytes");
  const int64_t rounds = call.Flag("covers_instances") ? 1 : call.instances;
  const int launches = call.Integer("launches");
  for (int64_t instance = 0; instance < rounds; ++instance) {
    for (int i = 0; i < launches; ++i) LaunchOne(call, buffers, i, instance, compile);
  }
}

}  // namespace jaxdnn::cuda
