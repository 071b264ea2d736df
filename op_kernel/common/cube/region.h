// Named regions of a launch's workspace. A plan has a Region for each, and the binding's Workspace places them.
#pragma once

#include <cstdint>

namespace mindspeed_ops {

// Every block has `slots` slots of its own, so the workspace grows with the cores and not with the tensors.
struct Region {
    uint64_t address;
    uint32_t slots;
    uint32_t slotBytes;
};

}  // namespace mindspeed_ops
