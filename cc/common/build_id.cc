#include "common/call.h"

namespace jaxdnn {

int64_t BuildId() { return JAXDNN_BUILD_ID; }

}  // namespace jaxdnn
