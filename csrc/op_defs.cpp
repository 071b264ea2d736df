// This file and op_host/ are built against sim/'s headers even for a chip, where they serve only as a table.
#include "op_defs.h"

#include <algorithm>

#include "register/op_def_registry.h"

namespace mindspeed_ops {

std::vector<DeclaredTensor> DeclaredTensors(const std::string& opType) {
    const mindspeed_sim::OpSpec& spec = mindspeed_sim::OpRegistry().at(opType);
    std::vector<DeclaredTensor> tensors;
    for (const auto* side : {&spec.inputs, &spec.outputs}) {
        for (const mindspeed_sim::TensorSpec& tensor : *side) {
            // An output that is named like an input has no parameter of its own.
            const auto isIt = [&](const DeclaredTensor& other) { return other.name == tensor.name; };
            if (std::none_of(tensors.begin(), tensors.end(), isIt))
                tensors.push_back({tensor.name, {tensor.types.begin(), tensor.types.end()}});
        }
    }
    return tensors;
}

}  // namespace mindspeed_ops
