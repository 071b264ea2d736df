// What an aclTensor holds.
#pragma once

#include <vector>

#include "aclnn/acl_meta.h"
#include "exe_graph/runtime/context.h"

struct aclTensor {
    mindspeed_sim::TensorInfo info;
    bool contiguous = true;
    // The view as it was given, in elements.
    void* storage;
    int64_t offset;
    std::vector<int64_t> strides;
};

namespace mindspeed_sim {

uint64_t ByteSize(const TensorInfo& tensor);
const char* TypeName(ge::DataType type);

}  // namespace mindspeed_sim
