// Calls that fill or rearrange.
#pragma once

#include "ascendc/vector/operands.h"

namespace AscendC {

struct CopyRepeatParams {
    CopyRepeatParams() = default;
    CopyRepeatParams(mindspeed_sim::Field dstBlk, mindspeed_sim::Field srcBlk, mindspeed_sim::Field dstRep,
                     mindspeed_sim::Field srcRep)
        : dstStride(dstBlk), srcStride(srcBlk), dstRepeatSize(dstRep), srcRepeatSize(srcRep) {}

    mindspeed_sim::Field dstStride = 0;
    mindspeed_sim::Field srcStride = 0;
    mindspeed_sim::Field dstRepeatSize = 8;
    mindspeed_sim::Field srcRepeatSize = 8;
};

struct GatherRepeatParams : BrcbRepeatParams {
    using BrcbRepeatParams::BrcbRepeatParams;
};

struct GatherMaskParams {
    GatherMaskParams() = default;
    GatherMaskParams(mindspeed_sim::Field src0Blk, mindspeed_sim::Field repeats, mindspeed_sim::Field src0Rep,
                     mindspeed_sim::Field src1Rep)
        : src0BlockStride(src0Blk), repeatTimes(repeats), src0RepeatStride(src0Rep), src1RepeatStride(src1Rep) {}

    mindspeed_sim::Field src0BlockStride = 1;
    mindspeed_sim::Field repeatTimes = 0;
    mindspeed_sim::Field src0RepeatStride = 8;
    mindspeed_sim::Field src1RepeatStride = 8;
};

}  // namespace AscendC

namespace mindspeed_sim {

template <typename T>
constexpr void RequireMovable() {
    static_assert(sizeof(T) == 2 || sizeof(T) == 4, "an A2 has this instruction for 16 and 32 bits only");
}

template <typename T>
Immediate BitsOf(T value) {
    RequireMovable<T>();
    Immediate immediate{};
    __builtin_memcpy(&immediate, &value, sizeof(T));
    return immediate;
}

// Returns how many lanes it keeps.
MINDSPEED_SIM_API uint64_t IssueGatherMask(VectorInstruction gather);

template <typename T>
uint64_t IssueGatherMask(const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<T>& src, uint8_t pattern,
                         LocalAddress bits, bool counts, uint32_t mask, const AscendC::GatherMaskParams& params,
                         Site site) {
    RequireMovable<T>();
    const Field lanes = counts ? mask : kRepeatBytes / sizeof(T);
    return IssueGatherMask({VectorOp::kGatherMask, false, lanes, params.repeatTimes, OperandOf(dst),
                            OperandOf(src, params.src0BlockStride, params.src0RepeatStride),
                            VectorOperand{{}, Element::kUInt8, 1, params.src1RepeatStride}, Immediate{}, site, pattern,
                            bits});
}

}  // namespace mindspeed_sim

namespace AscendC {

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, const int32_t& count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCounted(VectorOp::kDuplicate, count, OperandOf(dst), {}, {}, BitsOf(scalar), site);
}

template <typename T, bool isSetMask = true>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, mindspeed_sim::Mask mask, mindspeed_sim::Field repeatTime,
               mindspeed_sim::Field dstBlockStride, mindspeed_sim::Field dstRepeatStride, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    Issue(VectorInstruction{VectorOp::kDuplicate, false, mask.Lanes<isSetMask>(site), repeatTime,
                            OperandOf(dst, dstBlockStride, dstRepeatStride), VectorOperand{}, VectorOperand{},
                            BitsOf(scalar), site});
}

// dst[i] is firstValue + i.
template <typename T>
void CreateVecIndex(const LocalTensor<T>& dst, const T& firstValue, uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, float, half, int32_t, int16_t>();
    IssueCounted(VectorOp::kCreateVecIndex, count, OperandOf(dst), {}, {}, ImmediateOf(firstValue), site);
}

// Within the unified buffer. A tail short of a whole block is dropped.
template <typename T>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    constexpr uint32_t perBlock = kBlockBytes / sizeof(T);
    IssueCounted(VectorOp::kDataCopy, count / perBlock * perBlock, OperandOf(dst), OperandOf(src), {}, {}, site);
}

template <typename T, bool isSetMask = true>
void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, mindspeed_sim::Mask mask,
          mindspeed_sim::Field repeatTime, const CopyRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireMovable<T>();
    Issue(Strided(VectorOp::kCopy, mask.Lanes<isSetMask>(site), repeatTime, dst, src,
                  {strides.dstStride, strides.srcStride, strides.dstRepeatSize, strides.srcRepeatSize}, {}, site));
}

// Fills one block of dst with each element of src, eight elements a repeat.
template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, mindspeed_sim::Field repeatTime,
          const BrcbRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireMovable<T>();
    Issue(VectorInstruction{VectorOp::kBrcb, false, kRepeatBytes / sizeof(T), repeatTime,
                            OperandOf(dst, strides.dstBlkStride, strides.dstRepStride), OperandOf(src, 1, 1),
                            VectorOperand{}, Immediate{}, site});
}

// dst[i] is the element srcBaseAddr + srcOffset[i] bytes into src.
template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& srcOffset,
            uint32_t srcBaseAddr, uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireMovable<T>();
    IssueCounted(VectorOp::kGather, count, OperandOf(dst), OperandOf(src), OperandOf(srcOffset),
                 ImmediateOf(srcBaseAddr), site);
}

// Packs the lanes whose bit is set into dst, and counts them. A repeat is `mask` lanes long if reduceMode is set,
// however many those are, and 256 bytes otherwise.
template <typename T, typename U>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<U>& src1Pattern,
                bool reduceMode, uint32_t mask, const GatherMaskParams& params, uint64_t& rsvdCnt, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    static_assert(std::is_unsigned_v<U> && sizeof(U) == sizeof(T), "GatherMask's bits are unsigned, and as wide as T");
    rsvdCnt = IssueGatherMask(dst, src0, 0, TensorAccess::Address(src1Pattern), reduceMode, mask, params, site);
}

// Patterns 1 and 2 keep the first or second lane of every two, 3 to 6 one of every four, and 7 all.
template <typename T>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src0, uint8_t src1Pattern, bool reduceMode,
                uint32_t mask, const GatherMaskParams& params, uint64_t& rsvdCnt, MINDSPEED_SIM_SITE) {
    if (src1Pattern < 1 || src1Pattern > 7) Fault("GatherMask: field out of range: the patterns are 1 to 7", site);
    rsvdCnt = IssueGatherMask(dst, src0, src1Pattern, {}, reduceMode, mask, params, site);
}

// Fills each block of dst from src, at the byte offset that `offset` gives for it.
template <typename T>
void Gatherb(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& offset,
             mindspeed_sim::Field repeatTime, const GatherRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, uint16_t, uint32_t>();
    Issue(VectorInstruction{VectorOp::kGatherb, false, kRepeatBytes / sizeof(T), repeatTime,
                            OperandOf(dst, strides.dstBlkStride == 0 ? 1 : strides.dstBlkStride, strides.dstRepStride),
                            OperandOf(src), OperandOf(offset), Immediate{}, site});
}

}  // namespace AscendC
