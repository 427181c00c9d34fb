// Turns a function of a Call into an XLA FFI handler.

#pragma once

#include <memory>

#include "common/call.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jaxdnn {

enum class Role { kCpuExecute, kCudaExecute, kCudaInitialize };

using RawHandler = XLA_FFI_Error*(XLA_FFI_CallFrame*);

std::function<RawHandler> Bind(Stage stage, Role role);

template <Stage kStage, Role kRole>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  static const auto* bound = new std::function<RawHandler>(Bind(kStage, kRole));
  return (*bound)(frame);
}

}  // namespace jaxdnn
