// What an aclTensor holds.
#pragma once

#include "aclnn/acl_meta.h"
#include "exe_graph/runtime/context.h"

struct aclTensor {
    mindspeed_sim::TensorInfo info;
    bool contiguous = true;
};

namespace mindspeed_sim {

uint64_t ByteSize(const TensorInfo& tensor);
const char* TypeName(ge::DataType type);

}  // namespace mindspeed_sim
