// One entry of an index tensor, through the scalar unit.
#pragma once

#include "kernel_operator.h"

namespace mindspeed_ops {

template <typename Integer>
__aicore__ inline int64_t ReadIndexAs(GM_ADDR data, int64_t position) {
    AscendC::GlobalTensor<Integer> entries;
    entries.SetGlobalBuffer(reinterpret_cast<__gm__ Integer*>(data));
    return entries.GetValue(position);
}

__aicore__ inline int64_t ReadIndex(GM_ADDR data, int64_t entryBytes, int64_t position) {
    return entryBytes == 4 ? ReadIndexAs<int32_t>(data, position) : ReadIndexAs<int64_t>(data, position);
}

}  // namespace mindspeed_ops
