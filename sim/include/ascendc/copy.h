// Copies between global memory and the unified buffer.
#pragma once

#include <cstdint>

#include "ascendc/tensor.h"

namespace AscendC {

// The strides are gaps, from the end of one block to the start of the next: bytes in global memory, 32 B in the buffer.
struct DataCopyExtParams {
    DataCopyExtParams() = default;
    DataCopyExtParams(mindspeed_sim::Field count, mindspeed_sim::Field len, mindspeed_sim::Field srcGap,
                      mindspeed_sim::Field dstGap, uint32_t reserved)
        : blockCount(count), blockLen(len), srcStride(srcGap), dstStride(dstGap), rsv(reserved) {}

    mindspeed_sim::Field blockCount = 1;
    mindspeed_sim::Field blockLen = 0;
    mindspeed_sim::Field srcStride = 0;
    mindspeed_sim::Field dstStride = 0;
    uint32_t rsv = 0;
};

// Only the default, no padding: whatever follows a block up to its next 32 B boundary is junk.
template <typename T>
struct DataCopyPadExtParams {};

}  // namespace AscendC

namespace mindspeed_sim {

inline void IssueCopy(Pipe pipe, LocalAddress local, uint8_t* global, const AscendC::DataCopyExtParams& params,
                      Site site) {
    const bool inbound = pipe == Pipe::kMte2;
    const Field localGap = inbound ? params.dstStride : params.srcStride;
    const Field globalGap = inbound ? params.srcStride : params.dstStride;
    const Field blocks = (params.blockLen + kBlockBytes - 1) / kBlockBytes;
    Issue(CopyInstruction{pipe, local, global, params.blockCount, params.blockLen, (blocks + localGap) * kBlockBytes,
                          params.blockLen + globalGap, site});
}

}  // namespace mindspeed_sim

namespace AscendC {

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& params,
                 const DataCopyPadExtParams<T>&, mindspeed_sim::Site site = mindspeed_sim::Site::Here()) {
    using Access = mindspeed_sim::TensorAccess;
    mindspeed_sim::IssueCopy(mindspeed_sim::Pipe::kMte2, Access::Address(dst), Access::Address(src), params, site);
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params,
                 mindspeed_sim::Site site = mindspeed_sim::Site::Here()) {
    using Access = mindspeed_sim::TensorAccess;
    mindspeed_sim::IssueCopy(mindspeed_sim::Pipe::kMte3, Access::Address(src), Access::Address(dst), params, site);
}

}  // namespace AscendC
