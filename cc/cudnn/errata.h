// The convolution engines that are known to give wrong results or to crash.

#pragma once

#include "common/conv.h"

namespace jaxdnn::cudnn {

// `version` is cuDNN's, such as 91900, and `capability` the card's, such as 86.
inline Shape FaultyEngines(ConvPass pass, bool three_axes, int64_t version, int capability) {
  const bool forward = pass == ConvPass::kY;
  Shape engines;
  // Wrong results on large volumes (pytorch#163539).
  if (forward && three_axes && version >= 90800 && version < 91500) engines.push_back(23);
  // Numerical faults, for which no fixed version is known (pytorch#171747).
  if (pass == ConvPass::kDx && three_axes) engines.push_back(23);
  // Its results do not repeat (pytorch#188288).
  if (forward && capability == 86 && version >= 92301 && version < 92400) engines.push_back(5);
  // Illegal accesses, with a cuBLAS before 13.6.1 (pytorch#191701).
  if (capability == 120 && version >= 92300) engines.push_back(forward ? 58 : 63);
  return engines;
}

}  // namespace jaxdnn::cudnn
