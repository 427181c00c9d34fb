// Tuning results on disk: one small file for each problem, which any process may replace.
// Nothing here fails. A file that cannot be read or written only costs a retune.

#pragma once

#include <optional>
#include <string>

#include "cudnn/plan_id.h"

namespace jaxdnn::cudnn {

// `key` names the card, the cuDNN version and the problem, on one line.
std::optional<PlanId> LoadTuning(const std::string& key);
void SaveTuning(const std::string& key, const PlanId& id);

}  // namespace jaxdnn::cudnn
