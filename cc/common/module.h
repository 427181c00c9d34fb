// The table of targets that a native module exports: {name: {stage: capsule}}.

#pragma once

#include <nanobind/nanobind.h>

#include "common/handler.h"

namespace jaxdnn {

template <Stage kStage, Role kRole>
nanobind::capsule Capsule() {
  return nanobind::capsule(reinterpret_cast<void*>(&Handler<kStage, kRole>));
}

template <Role kRole>
class Targets {
 public:
  explicit Targets(nanobind::module_& module) {
    module.attr("targets") = table_;
    module.attr("build_id") = BuildId();
  }

  template <Stage kExecute>
  nanobind::dict Add(const char* name) {
    nanobind::dict stages;
    stages["execute"] = Capsule<kExecute, kRole>();
    table_[name] = stages;
    return stages;
  }

 private:
  nanobind::dict table_;
};

}  // namespace jaxdnn
