// The strides that a vector call takes, and the lowering that all calls share.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ascendc/tensor.h"
#include "ascendc/vector/mask.h"
#include "sim/vector_instruction.h"

namespace AscendC {

struct UnaryRepeatParams {
    UnaryRepeatParams() = default;
    UnaryRepeatParams(mindspeed_sim::Field dstBlk, mindspeed_sim::Field srcBlk, mindspeed_sim::Field dstRep,
                      mindspeed_sim::Field srcRep)
        : dstBlkStride(dstBlk), srcBlkStride(srcBlk), dstRepStride(dstRep), srcRepStride(srcRep) {}

    mindspeed_sim::Field dstBlkStride = 1;
    mindspeed_sim::Field srcBlkStride = 1;
    mindspeed_sim::Field dstRepStride = 8;
    mindspeed_sim::Field srcRepStride = 8;
};

struct BinaryRepeatParams {
    BinaryRepeatParams() = default;
    BinaryRepeatParams(mindspeed_sim::Field dstBlk, mindspeed_sim::Field src0Blk, mindspeed_sim::Field src1Blk,
                       mindspeed_sim::Field dstRep, mindspeed_sim::Field src0Rep, mindspeed_sim::Field src1Rep)
        : dstBlkStride(dstBlk),
          src0BlkStride(src0Blk),
          src1BlkStride(src1Blk),
          dstRepStride(dstRep),
          src0RepStride(src0Rep),
          src1RepStride(src1Rep) {}

    mindspeed_sim::Field dstBlkStride = 1;
    mindspeed_sim::Field src0BlkStride = 1;
    mindspeed_sim::Field src1BlkStride = 1;
    mindspeed_sim::Field dstRepStride = 8;
    mindspeed_sim::Field src0RepStride = 8;
    mindspeed_sim::Field src1RepStride = 8;
};

struct BrcbRepeatParams {
    BrcbRepeatParams() = default;
    BrcbRepeatParams(mindspeed_sim::Field dstBlk, mindspeed_sim::Field dstRep)
        : dstBlkStride(dstBlk), dstRepStride(dstRep) {}

    mindspeed_sim::Field dstBlkStride = 1;
    mindspeed_sim::Field dstRepStride = 8;
};

}  // namespace AscendC

namespace mindspeed_sim {

template <typename T>
MINDSPEED_SIM_INLINE VectorOperand OperandOf(const AscendC::LocalTensor<T>& tensor, Field blockStride = 1,
                                             Field repeatStride = kBlocksPerRepeat) {
    return {TensorAccess::Address(tensor), ElementOf<T>(), blockStride, repeatStride};
}

MINDSPEED_SIM_INLINE VectorInstruction Counted(VectorOp op, int64_t count, VectorOperand dst, VectorOperand src0,
                                               VectorOperand src1, Immediate immediate, Site site) {
    return {op, true, count, 1, dst, src0, src1, immediate, site};
}

MINDSPEED_SIM_INLINE void IssueCounted(VectorOp op, int64_t count, VectorOperand dst, VectorOperand src0,
                                       VectorOperand src1, Immediate immediate, Site site) {
    Issue(Counted(op, count, dst, src0, src1, immediate, site));
}

template <typename T, typename U>
MINDSPEED_SIM_INLINE VectorInstruction Strided(VectorOp op, Field lanes, Field repeats,
                                               const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<U>& src,
                                               const AscendC::UnaryRepeatParams& strides, Immediate immediate,
                                               Site site) {
    const VectorOperand to = OperandOf(dst, strides.dstBlkStride, strides.dstRepStride);
    const VectorOperand from = OperandOf(src, strides.srcBlkStride, strides.srcRepStride);
    return {op, false, lanes, repeats, to, from, {}, immediate, site};
}

template <typename T>
MINDSPEED_SIM_INLINE VectorInstruction Strided(VectorOp op, Field lanes, Field repeats,
                                               const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<T>& src0,
                                               const AscendC::LocalTensor<T>& src1,
                                               const AscendC::BinaryRepeatParams& strides, Site site) {
    const VectorOperand to = OperandOf(dst, strides.dstBlkStride, strides.dstRepStride);
    const VectorOperand first = OperandOf(src0, strides.src0BlkStride, strides.src0RepStride);
    const VectorOperand second = OperandOf(src1, strides.src1BlkStride, strides.src1RepStride);
    return {op, false, lanes, repeats, to, first, second, {}, site};
}

template <typename T, typename... Taken>
constexpr void RequireType() {
    static_assert(!std::is_same_v<T, bfloat16_t>, "the A2 vector unit has no bf16 arithmetic: Cast to float first");
    static_assert(kIsOneOf<T, bfloat16_t, Taken...>, "an A2, or sim/, lacks this instruction for this element type");
}

template <typename T>
Immediate ImmediateOf(T value) {
    Immediate immediate;
    if constexpr (std::is_integral_v<T>) {
        immediate.integer = static_cast<int32_t>(value);
    } else {
        immediate.real = value;
    }
    return immediate;
}

}  // namespace mindspeed_sim
