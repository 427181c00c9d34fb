// Tuning results on disk: one small file for each problem, which any process may replace.
// Nothing here fails. A file that cannot be read or written only costs a retune.

#pragma once

#include <optional>
#include <string>

#include "cudnn/plan_id.h"

namespace jaxdnn::cudnn {

struct Tuning {
  PlanId id;
  // A file may lack these two.
  float microseconds = 0;
  int64_t workspace_bytes = 0;

  bool timed() const { return microseconds > 0 && workspace_bytes >= 0; }
};

// `key` names the card, the cuDNN version and the problem, on one line.
std::optional<Tuning> LoadTuning(const std::string& key);
void SaveTuning(const std::string& key, const Tuning& tuning);

}  // namespace jaxdnn::cudnn
