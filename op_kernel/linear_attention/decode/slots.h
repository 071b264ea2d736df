// Each row's slot in a pool of states.
#pragma once

#include "../../common/vector/id_list.h"
#include "tiling.h"

namespace mindspeed_ops {

constexpr int64_t kPadding = -1;

// state_indices may hold anything: whatever names no slot is padding. Without it, a row's slot is its own number.
__aicore__ __inline__ int64_t SlotOf(int64_t row, GM_ADDR stateIndices, const SlotLayout& pool) {
    const IdList indices{stateIndices, pool.indexBytes};
    if (indices.Present()) return indices.Below(pool.slots, row);
    return row < pool.slots ? row : kPadding;
}

}  // namespace mindspeed_ops
