// Copies between global memory and a core's own: the unified buffer, or L1 on the way in.
#pragma once

#include <cstdint>

#include "ascendc/tensor.h"
#include "sim/launch.h"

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

// For DataCopy, the length and both gaps count 32 B. For DataCopyPad, they are as above. Each has 16 bits.
struct DataCopyParams {
    DataCopyParams() = default;
    DataCopyParams(mindspeed_sim::Field count, mindspeed_sim::Field len, mindspeed_sim::Field srcGap,
                   mindspeed_sim::Field dstGap)
        : blockCount(count), blockLen(len), srcStride(srcGap), dstStride(dstGap) {}

    mindspeed_sim::Field blockCount = 1;
    mindspeed_sim::Field blockLen = 0;
    mindspeed_sim::Field srcStride = 0;
    mindspeed_sim::Field dstStride = 0;
};

// Elements to put on each side of a block. They, and the rest up to a 32 B boundary, get paddingValue if isPad is set,
// and else what SetPadValue gave. With no padding on either side, or no value, that rest is junk.
template <typename T>
struct DataCopyPadExtParams {
    DataCopyPadExtParams() = default;
    DataCopyPadExtParams(bool pads, mindspeed_sim::Field left, mindspeed_sim::Field right, T value)
        : isPad(pads), leftPadding(left), rightPadding(right), paddingValue(value) {}

    bool isPad = false;
    mindspeed_sim::Field leftPadding = 0;
    mindspeed_sim::Field rightPadding = 0;
    T paddingValue = {};
};

// The same, with the bits of the value.
struct DataCopyPadParams : DataCopyPadExtParams<uint64_t> {
    using DataCopyPadExtParams::DataCopyPadExtParams;
};

// One dimension of a slice, the innermost first: pieces that lie `stride` apart, from startIndex to endIndex. A piece
// has burstLen blocks in the first dimension, and one index in any other.
struct SliceInfo {
    uint32_t startIndex = 0;
    uint32_t endIndex = 31;
    uint32_t stride = 0;
    uint32_t burstLen = 32;
    uint32_t shapeValue = 0;
};

inline constexpr int32_t K_MAX_DIM = 8;
inline constexpr uint16_t ONE_BLK_SIZE = mindspeed_sim::kBlockBytes;

template <typename T>
void SetPadValue(T paddingValue) {
    static_assert(sizeof(T) <= 4, "a pad value has up to 32 bits");
    uint32_t bits;
    for (uint32_t byte = 0; byte < sizeof(bits); byte += sizeof(T))
        __builtin_memcpy(reinterpret_cast<uint8_t*>(&bits) + byte, &paddingValue, sizeof(T));
    mindspeed_sim::CurrentCore().padValue = bits;
}

}  // namespace AscendC

namespace mindspeed_sim {

inline CopyInstruction CopyOf(Pipe pipe, LocalAddress local, uint8_t* global, const AscendC::DataCopyExtParams& params,
                              Site site, Field padBytes = 0) {
    const bool inbound = pipe == Pipe::kMte2;
    const Field localGap = inbound ? params.dstStride : params.srcStride;
    const Field globalGap = inbound ? params.srcStride : params.dstStride;
    const Field blocks = (params.blockLen + padBytes + kBlockBytes - 1) / kBlockBytes;
    return {pipe,
            local,
            global,
            params.blockCount,
            params.blockLen,
            (blocks + localGap) * kBlockBytes,
            params.blockLen + globalGap,
            site};
}

template <typename T>
void RequireWholeElements(const AscendC::DataCopyExtParams& params, Site site) {
    if (params.blockLen % sizeof(T) != 0)
        Fault("DataCopyPad: field out of range: the block length is a multiple of the element size", site);
}

MINDSPEED_SIM_API AscendC::DataCopyExtParams Extended(const AscendC::DataCopyParams& params, Site site);
MINDSPEED_SIM_API void CopyBlocks(Pipe pipe, LocalAddress local, uint8_t* global, const AscendC::DataCopyParams& params,
                                  Site site);
MINDSPEED_SIM_API void CopyPadded(LocalAddress local, uint8_t* global, const AscendC::DataCopyExtParams& params,
                                  Field leftBytes, Field rightBytes, Site site);
MINDSPEED_SIM_API void CopySlices(Pipe pipe, LocalAddress local, uint8_t* global, const AscendC::SliceInfo* localSlice,
                                  const AscendC::SliceInfo* globalSlice, uint32_t dimensions, Field elementBytes,
                                  Site site);

}  // namespace mindspeed_sim

#define MINDSPEED_SIM_IN \
    mindspeed_sim::Pipe::kMte2, mindspeed_sim::TensorAccess::Address(dst), mindspeed_sim::TensorAccess::Address(src)
#define MINDSPEED_SIM_OUT \
    mindspeed_sim::Pipe::kMte3, mindspeed_sim::TensorAccess::Address(src), mindspeed_sim::TensorAccess::Address(dst)

namespace AscendC {

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& params,
                 const DataCopyPadExtParams<T>& pad, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireWholeElements<T>(params, site);
    if (pad.leftPadding == 0 && pad.rightPadding == 0) return Issue(CopyOf(MINDSPEED_SIM_IN, params, site));
    if constexpr (sizeof(T) <= 4) {
        if (pad.isPad) SetPadValue(pad.paddingValue);
    } else if (pad.isPad) {
        if (pad.paddingValue != 0) Fault("DataCopyPad: field out of range: 64 bits are padded with 0 only", site);
        SetPadValue(0);
    }
    CopyPadded(TensorAccess::Address(dst), TensorAccess::Address(src), params, pad.leftPadding * sizeof(T),
               pad.rightPadding * sizeof(T), site);
}

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params,
                 const DataCopyPadParams& pad, MINDSPEED_SIM_SITE) {
    DataCopyPadExtParams<T> typed(pad.isPad, pad.leftPadding, pad.rightPadding, {});
    __builtin_memcpy(static_cast<void*>(&typed.paddingValue), &pad.paddingValue, sizeof(T));
    DataCopyPad(dst, src, Extended(params, site), typed, site);
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params,
                 MINDSPEED_SIM_SITE) {
    mindspeed_sim::RequireWholeElements<T>(params, site);
    Issue(CopyOf(MINDSPEED_SIM_OUT, params, site));
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params,
                 MINDSPEED_SIM_SITE) {
    DataCopyPad(dst, src, Extended(params, site), site);
}

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& params, MINDSPEED_SIM_SITE) {
    CopyBlocks(MINDSPEED_SIM_IN, params, site);
}

template <typename T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& params, MINDSPEED_SIM_SITE) {
    CopyBlocks(MINDSPEED_SIM_OUT, params, site);
}

// By a count, a tail short of a whole block is dropped.
template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, uint32_t count, MINDSPEED_SIM_SITE) {
    DataCopy(dst, src, DataCopyParams(1, count * sizeof(T) / ONE_BLK_SIZE, 0, 0), site);
}

template <typename T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, MINDSPEED_SIM_SITE) {
    DataCopy(dst, src, DataCopyParams(1, count * sizeof(T) / ONE_BLK_SIZE, 0, 0), site);
}

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const SliceInfo dstSliceInfo[],
              const SliceInfo srcSliceInfo[], uint32_t dimValue = 1, MINDSPEED_SIM_SITE) {
    CopySlices(MINDSPEED_SIM_IN, dstSliceInfo, srcSliceInfo, dimValue, sizeof(T), site);
}

template <typename T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const SliceInfo dstSliceInfo[],
              const SliceInfo srcSliceInfo[], uint32_t dimValue = 1, MINDSPEED_SIM_SITE) {
    CopySlices(MINDSPEED_SIM_OUT, srcSliceInfo, dstSliceInfo, dimValue, sizeof(T), site);
}

}  // namespace AscendC

#undef MINDSPEED_SIM_IN
#undef MINDSPEED_SIM_OUT
