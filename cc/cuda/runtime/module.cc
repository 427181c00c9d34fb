#include "common/module.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "cuda/runtime/launcher.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/targets.h"
#include "cudnn/targets.h"

namespace jaxdnn {
namespace {

namespace nb = nanobind;

// `preloads` has the initialize stages for a process with several GPUs, by the target's name.
struct CudaTargets : Targets<Role::kCudaExecute> {
  explicit CudaTargets(nb::module_& module) : Targets(module) {
    module.attr("preloads") = preloads;
  }

  nb::dict preloads;
};

template <Stage kExecute>
void Preload(const Call& call) {
  cuda::LoadKernelsOf(kExecute, call);
}

template <Stage kExecute>
void AddKernel(CudaTargets& targets, const char* name) {
  targets.Add<kExecute>(name);
  targets.preloads[name] = Capsule<Preload<kExecute>, Role::kCudaInitialize>();
}

std::map<std::string, const cudnn::GraphOp*> graph_ops;

template <void (*kStage)(const cudnn::GraphOp&, const Call&), const cudnn::GraphOp& kOp>
void OnGraph(const Call& call) {
  kStage(kOp, call);
}

template <const cudnn::GraphOp& kOp>
void AddGraph(CudaTargets& targets) {
  const std::string name = std::string("jaxdnn_cudnn_") + kOp.name;
  graph_ops[name] = &kOp;
  targets.Add<OnGraph<cudnn::Execute, kOp>>(name.c_str())["initialize"] =
      Capsule<OnGraph<cudnn::Prepare, kOp>, Role::kCudaInitialize>();
  targets.preloads[name.c_str()] =
      Capsule<OnGraph<cudnn::PrepareReplica, kOp>, Role::kCudaInitialize>();
}

template <Stage kExecute>
void AddLegacy(CudaTargets& targets, const char* name) {
  targets.Add<kExecute>(name)["initialize"] = Capsule<cudnn::MakeHandle, Role::kCudaInitialize>();
}

// What `attempt` throws on this device, or "".
template <typename F>
std::string Failure(int device, F attempt) {
  try {
    const cuda::DeviceScope scope(device);
    attempt();
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

using BufferTypes = std::vector<std::tuple<std::string, std::string, Shape>>;
using Attributes = std::vector<std::tuple<std::string, Shape, double>>;

// A call without data, as it is known at lowering. It refers to the names that it is given.
Call Outline(const BufferTypes& buffers, const Attributes& attributes) {
  Call call;
  for (const auto& [name, type, shape] : buffers) {
    call.buffers.push_back({name, ParseDType(type), shape, nullptr});
  }
  for (const auto& [name, integers, real] : attributes) {
    call.attributes.push_back({name, integers, real});
  }
  return call;
}

// Why cuDNN cannot run a call on this device, or "" if it can.
std::string Refusal(int device, const std::string& target, const BufferTypes& buffers,
                    const Attributes& attributes) {
  const Call call = Outline(buffers, attributes);
  return Failure(device, [&] {
    if (!graph_ops.count(target)) return cudnn::MakeHandle(call);
    cudnn::Probe(*graph_ops.at(target), call, 1);
  });
}

Shape Workspaces(int device, const std::string& target, const BufferTypes& buffers,
                 const Attributes& attributes, size_t count) {
  const cuda::DeviceScope scope(device);
  return cudnn::Probe(*graph_ops.at(target), Outline(buffers, attributes), count);
}

// The microseconds and the workspace of the plan that cudnn::Try finds.
std::optional<std::pair<float, int64_t>> Trial(int device, const std::string& target,
                                               const BufferTypes& buffers,
                                               const Attributes& attributes, float enough,
                                               float rival) {
  const cuda::DeviceScope scope(device);
  const auto tuning =
      cudnn::Try(*graph_ops.at(target), Outline(buffers, attributes), {enough, rival});
  if (!tuning) return std::nullopt;
  return std::pair(tuning->microseconds, tuning->workspace_bytes);
}

std::map<std::string, int> Hardware(int device) {
  const cuda::DeviceScope scope(device);
  int driver;
  JAXDNN_CUDA(cudaDriverGetVersion, &driver);
  return {{"driver", driver},
          {"has_grid_barrier", cuda::HasGridBarrier()},
          {"capability", cuda::ComputeCapability()},
          {"multiprocessors", cuda::CurrentDevice().multiprocessors},
          {"shared_bytes", cuda::CurrentDevice().shared_bytes},
          {"l2_bytes", cuda::CurrentDevice().l2_bytes},
          {"cluster_blocks", cuda::CurrentDevice().features.cluster_blocks},
          {"kilohertz", cuda::AttributeOfCurrentDevice(cudaDevAttrClockRate)},
          {"memory_kilohertz", cuda::AttributeOfCurrentDevice(cudaDevAttrMemoryClockRate)},
          {"memory_bits", cuda::AttributeOfCurrentDevice(cudaDevAttrGlobalMemoryBusWidth)}};
}

int64_t Memory(int device) {
  cudaDeviceProp properties;
  JAXDNN_CUDA(cudaGetDeviceProperties, &properties, device);
  return properties.totalGlobalMem;
}

bool Reaches(int device, int peer) {
  int reaches;
  JAXDNN_CUDA(cudaDeviceCanAccessPeer, &reaches, device, peer);
  return reaches;
}

// The launcher calls this on one of XLA's threads.
std::string CubinFromPython(std::string_view source, int capability) {
  const nb::gil_scoped_acquire gil;
  try {
    const nb::object compile = nb::module_::import_("jaxdnn._nvrtc.variants").attr("cubin");
    const nb::bytes cubin(compile(std::string(source), capability));
    return std::string(cubin.c_str(), cubin.size());
  } catch (const nb::python_error& error) {
    Fail(nb::str(error.value()).c_str());
  }
}

void LoadVariants(const Call& call) { cuda::LoadVariants(call, CubinFromPython); }
void LaunchVariants(const Call& call) { cuda::LaunchVariants(call, CubinFromPython); }

// What is absent is left out.
std::map<std::string, std::string> Versions() {
  auto text = [](int v) { return std::to_string(v / 1000) + "." + std::to_string(v % 1000 / 10); };
  std::map<std::string, std::string> versions = {{"cuda", text(CUDART_VERSION)}};
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return versions;
  versions["driver"] = text(driver);
  try {
    const size_t v = cudnn::Version();
    versions["cudnn"] = std::to_string(v / 10000) + "." + std::to_string(v / 100 % 100) + "." +
                        std::to_string(v % 100);
  } catch (const std::runtime_error&) {
  }
  return versions;
}

}  // namespace
}  // namespace jaxdnn

NB_MODULE(_cuda, module) {
  using namespace jaxdnn;
  CudaTargets targets(module);
  AddKernel<cuda::Conv>(targets, "jaxdnn_conv");
  AddKernel<cuda::ConvDw>(targets, "jaxdnn_conv_dw");
  AddKernel<cuda::ConvDx>(targets, "jaxdnn_conv_dx");
  AddKernel<cuda::CrossEntropy>(targets, "jaxdnn_cross_entropy");
  AddKernel<cuda::CrossEntropyGrad>(targets, "jaxdnn_cross_entropy_grad");
  AddKernel<cuda::GridSample>(targets, "jaxdnn_grid_sample");
  AddKernel<cuda::GridSampleGrad>(targets, "jaxdnn_grid_sample_grad");
  AddKernel<cuda::Im2col>(targets, "jaxdnn_im2col");
  AddKernel<cuda::LayerNorm>(targets, "jaxdnn_layer_norm");
  AddKernel<cuda::LayerNormGrad>(targets, "jaxdnn_layer_norm_grad");
  AddKernel<cuda::Map>(targets, "jaxdnn_map");
  AddKernel<cuda::MaxPool>(targets, "jaxdnn_max_pool");
  AddKernel<cuda::MaxPoolGrad>(targets, "jaxdnn_max_pool_grad");
  AddKernel<cuda::MaxUnpool>(targets, "jaxdnn_max_unpool");
  AddKernel<cuda::MaxUnpoolGrad>(targets, "jaxdnn_max_unpool_grad");
  AddKernel<cuda::Optimize>(targets, "jaxdnn_optimize");
  AddKernel<cuda::Reduce>(targets, "jaxdnn_reduce");
  AddKernel<cuda::Resample>(targets, "jaxdnn_resample");
  AddKernel<cuda::Softmax>(targets, "jaxdnn_softmax");
  AddKernel<cuda::SoftmaxGrad>(targets, "jaxdnn_softmax_grad");
  AddKernel<cuda::Transpose>(targets, "jaxdnn_transpose");

  AddGraph<cudnn::kConv>(targets);
  AddGraph<cudnn::kConvDx>(targets);
  AddGraph<cudnn::kConvDw>(targets);
  AddGraph<cudnn::kBatchNorm>(targets);
  AddGraph<cudnn::kBatchNormGrad>(targets);
  AddLegacy<cudnn::Activate>(targets, "jaxdnn_cudnn_activate");
  AddLegacy<cudnn::ActivateGrad>(targets, "jaxdnn_cudnn_activate_grad");
  AddLegacy<cudnn::FrozenBatchNorm>(targets, "jaxdnn_cudnn_frozen_batch_norm");
  AddLegacy<cudnn::Lrn>(targets, "jaxdnn_cudnn_lrn");
  AddLegacy<cudnn::LrnGrad>(targets, "jaxdnn_cudnn_lrn_grad");
  AddLegacy<cudnn::Pool>(targets, "jaxdnn_cudnn_pool");
  AddLegacy<cudnn::PoolGrad>(targets, "jaxdnn_cudnn_pool_grad");
  AddLegacy<cudnn::Softmax>(targets, "jaxdnn_cudnn_softmax");
  AddLegacy<cudnn::SoftmaxGrad>(targets, "jaxdnn_cudnn_softmax_grad");

  // Python registers these stages under the name of each kernel that it specialises.
  nb::dict launcher;
  launcher["initialize"] = Capsule<LoadVariants, Role::kCudaInitialize>();
  launcher["execute"] = Capsule<LaunchVariants, Role::kCudaExecute>();
  module.attr("launcher") = launcher;

  module.def("memory", Memory).def("reaches", Reaches).def("versions", Versions);
  module.def("refusal", [](int device) { return Failure(device, cuda::LoadedFeatures); });
  module.def("hardware", Hardware);
  module.def("cudnn_refusal", Refusal, nb::call_guard<nb::gil_scoped_release>());
  module.def("cudnn_workspaces", Workspaces, nb::call_guard<nb::gil_scoped_release>());
  module.def("cudnn_trial", Trial, nb::call_guard<nb::gil_scoped_release>());
}
