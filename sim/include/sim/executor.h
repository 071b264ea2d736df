// The two phases of an aclnn call. The generated entry points forward to these.
#pragma once

#include <cstdint>
#include <vector>

#include "aclnn/acl_meta.h"
#include "register/op_def_registry.h"
#include "sim/launch.h"

namespace mindspeed_sim {

struct Operator {
    const char* type;
    const OpSpec& spec;
    // It serves all of the OpDef's type combinations.
    KernelEntry kernel;
};

// Checks the call against the OpDef and its shape inference, and runs tiling.
MINDSPEED_SIM_API aclnnStatus Prepare(const Operator& op, const std::vector<const aclTensor*>& inputs,
                                      std::vector<Attribute> attributes, const std::vector<const aclTensor*>& outputs,
                                      uint64_t* workspaceSize, aclOpExecutor** executor);

// Launches the kernel and frees the executor.
MINDSPEED_SIM_API aclnnStatus Execute(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                      aclrtStream stream);

}  // namespace mindspeed_sim
