// A kernel's view of its workspace.
#pragma once

#include "block.h"
#include "region.h"

namespace mindspeed_ops {

// One of this block's slots, as a matrix.
__aicore__ __inline__ Matrix SlotOf(const Region& region, uint32_t slot, int64_t width, FloatType type) {
    return {At(region.address) + (BlockIndex() * region.slots + slot) * region.slotBytes, width, type};
}

}  // namespace mindspeed_ops
