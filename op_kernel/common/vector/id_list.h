// A tensor of int32 or int64 in global memory, read by the scalar unit. It may hold anything.
#pragma once

#include "tile.h"

namespace mindspeed_ops {

struct IdList {
    GM_ADDR data;
    // This is the size of one entry. Zero if the tensor is absent.
    int64_t bytes;

    __aicore__ __inline__ bool Present() const { return bytes != 0; }
    __aicore__ __inline__ int64_t At(int64_t index) const {
        return bytes == 4 ? Read<int32_t>(index) : Read<int64_t>(index);
    }

    // The entry if it lies in [0, count), and otherwise -1.
    __aicore__ __inline__ int64_t Below(int64_t count, int64_t index) const {
        const int64_t id = At(index);
        return id >= 0 && id < count ? id : -1;
    }

private:
    template <typename Integer>
    __aicore__ __inline__ int64_t Read(int64_t index) const {
        AscendC::GlobalTensor<Integer> entries;
        entries.SetGlobalBuffer(reinterpret_cast<__gm__ Integer*>(data));
        return entries.GetValue(index);
    }
};

}  // namespace mindspeed_ops
