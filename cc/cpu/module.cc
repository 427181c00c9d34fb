#include "common/module.h"

#include "cpu/targets.h"

NB_MODULE(_cpu, module) {
  using namespace jaxdnn;
  Targets<Role::kCpuExecute> targets(module);
  targets.Add<cpu::Map>("jaxdnn_map");
  targets.Add<cpu::Reduce>("jaxdnn_reduce");
  targets.Add<cpu::Transpose>("jaxdnn_transpose");
  targets.Add<cpu::Optimize>("jaxdnn_optimize");
  targets.Add<cpu::Norm>("jaxdnn_norm");
  targets.Add<cpu::NormGrad>("jaxdnn_norm_grad");
  targets.Add<cpu::MaxPool>("jaxdnn_max_pool");
  targets.Add<cpu::MaxPoolGrad>("jaxdnn_max_pool_grad");
}
