// A pool of states is the elements from the start of its first slot to the end of its last.
#pragma once

#include "../../op_kernel/linear_attention/decode/tiling.h"
#include "../common/id_list.h"

namespace mindspeed_ops {

// An operator with a pool starts with these attributes.
enum PoolAttribute : size_t { kSlots, kSlotStride, kPoolAttributes };

inline SlotLayout SlotsOf(const gert::TilingContext* context, size_t stateIndices) {
    const gert::RuntimeAttrs& attributes = *context->GetAttrs();
    return {*attributes.GetInt(kSlots), *attributes.GetInt(kSlotStride), IdBytes(context, stateIndices)};
}

}  // namespace mindspeed_ops
