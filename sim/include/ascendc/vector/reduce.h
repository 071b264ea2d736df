// Reductions of each repeat, block or pair to one value. They join neighbours level by level, and keep NaN.
//
// dstRepStride counts what one whole repeat writes. A block or pair that the mask leaves out keeps its old result.
#pragma once

#include "ascendc/vector/operands.h"

namespace AscendC {

enum class ReduceType { SUM, MAX, MIN };

}  // namespace AscendC

namespace mindspeed_sim {

// `sum` is the first of the three ops that follow ReduceType's order.
template <AscendC::ReduceType type, typename T>
MINDSPEED_SIM_INLINE void IssueReduction(VectorOp sum, const AscendC::LocalTensor<T>& dst,
                                         const AscendC::LocalTensor<T>& src, Field lanes, Field repeats,
                                         Field dstRepStride, Field srcBlkStride, Field srcRepStride,
                                         AscendC::ReduceOrder order, Site site) {
    RequireType<T, float, half>();
    if (type == AscendC::ReduceType::SUM) order = AscendC::ReduceOrder::ORDER_ONLY_VALUE;
    Issue(VectorInstruction{static_cast<VectorOp>(static_cast<int>(sum) + static_cast<int>(type)), false, lanes,
                            repeats, OperandOf(dst, 1, dstRepStride), OperandOf(src, srcBlkStride, srcRepStride),
                            VectorOperand{}, Immediate{}, site, static_cast<uint8_t>(order)});
}

}  // namespace mindspeed_sim

#define MINDSPEED_SIM_OPERANDS                                                                        \
    const LocalTensor<T>&dst, const LocalTensor<T>&src, mindspeed_sim::Mask mask, int32_t repeatTime, \
        int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride
#define MINDSPEED_SIM_REDUCE(type, sum, order)                                                               \
    mindspeed_sim::IssueReduction<type>(mindspeed_sim::VectorOp::sum, dst, src, mask.Lanes<isSetMask>(site), \
                                        repeatTime, dstRepStride, srcBlkStride, srcRepStride, order, site)
// The names from before CANN 9.1. Those of blocks and pairs take the repeat count before the mask.
#define MINDSPEED_SIM_PARTIAL(Name, type, sum)                                                                    \
    template <typename T, bool isSetMask = true>                                                                  \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t repeatTime, mindspeed_sim::Mask mask, \
              int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride, MINDSPEED_SIM_SITE) {             \
        MINDSPEED_SIM_REDUCE(ReduceType::type, sum, ReduceOrder::ORDER_ONLY_VALUE);                               \
    }

namespace AscendC {

// An index counts the lanes of its repeat, is an unsigned integer as wide as T, and is the first among equals. With
// ORDER_ONLY_INDEX it has 32 bits.
template <ReduceType type, typename T, typename U = T, bool isSetMask = true>
void ReduceRepeat(MINDSPEED_SIM_OPERANDS, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, MINDSPEED_SIM_SITE) {
    MINDSPEED_SIM_REDUCE(type, kWholeReduceSum, order);
}

template <ReduceType type, typename T, typename U = T, bool isSetMask = true>
void ReduceDataBlock(MINDSPEED_SIM_OPERANDS, MINDSPEED_SIM_SITE) {
    MINDSPEED_SIM_REDUCE(type, kBlockReduceSum, ReduceOrder::ORDER_ONLY_VALUE);
}

template <ReduceType type, typename T, typename U = T, bool isSetMask = true>
void ReducePairElem(MINDSPEED_SIM_OPERANDS, MINDSPEED_SIM_SITE) {
    static_assert(type == ReduceType::SUM, "pairs can only be summed");
    MINDSPEED_SIM_REDUCE(type, kPairReduceSum, ReduceOrder::ORDER_ONLY_VALUE);
}

template <typename T, bool isSetMask = true>
void WholeReduceSum(MINDSPEED_SIM_OPERANDS, MINDSPEED_SIM_SITE) {
    MINDSPEED_SIM_REDUCE(ReduceType::SUM, kWholeReduceSum, ReduceOrder::ORDER_ONLY_VALUE);
}

template <typename T, bool isSetMask = true>
void WholeReduceMax(MINDSPEED_SIM_OPERANDS, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, MINDSPEED_SIM_SITE) {
    MINDSPEED_SIM_REDUCE(ReduceType::MAX, kWholeReduceSum, order);
}

template <typename T, bool isSetMask = true>
void WholeReduceMin(MINDSPEED_SIM_OPERANDS, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, MINDSPEED_SIM_SITE) {
    MINDSPEED_SIM_REDUCE(ReduceType::MIN, kWholeReduceSum, order);
}

MINDSPEED_SIM_PARTIAL(BlockReduceSum, SUM, kBlockReduceSum)
MINDSPEED_SIM_PARTIAL(BlockReduceMax, MAX, kBlockReduceSum)
MINDSPEED_SIM_PARTIAL(BlockReduceMin, MIN, kBlockReduceSum)
MINDSPEED_SIM_PARTIAL(PairReduceSum, SUM, kPairReduceSum)

}  // namespace AscendC

#undef MINDSPEED_SIM_OPERANDS
#undef MINDSPEED_SIM_REDUCE
#undef MINDSPEED_SIM_PARTIAL
