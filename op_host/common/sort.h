// Tiling's side of a sort.
#pragma once

#include "../../op_kernel/common/layout.h"

namespace mindspeed_ops {

// A list is padded to a power of two of runs.
inline uint32_t SortPitch(int64_t count) {
    uint32_t pitch = kSortLength;
    while (pitch < count) pitch *= 2;
    return pitch;
}

}  // namespace mindspeed_ops
