// The type combinations that op_host/ declares. The extension carries its own copy of the OpDefs, on every target,
// because CANN does not check the types of optional inputs, and a kernel would misread them.
#pragma once

#include <string>
#include <vector>

namespace mindspeed_ops {

struct DeclaredTensor {
    std::string name;
    // An aclDataType for each combination.
    std::vector<int> types;
};

// They come in the order of the aclnn function's parameters.
std::vector<DeclaredTensor> DeclaredTensors(const std::string& opType);

}  // namespace mindspeed_ops
