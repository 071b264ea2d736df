// Reductions of each repeat to one value. dstRepStride counts elements.
#pragma once

#include "ascendc/vector/operands.h"

namespace AscendC {

enum class ReduceOrder { ORDER_ONLY_VALUE };

template <typename T>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask, int32_t repeatTime,
                    int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireFloat<T>();
    Issue(VectorInstruction{VectorOp::kWholeReduceSum, false, mask, repeatTime, OperandOf(dst, 1, dstRepStride),
                            OperandOf(src, srcBlkStride, srcRepStride), VectorOperand{}, Immediate{}, site});
}

// NaN if any lane is. CANN's default order also stores an index, which sim/ lacks, so the order must be given.
template <typename T>
void WholeReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask, int32_t repeatTime,
                    int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride, ReduceOrder, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireFloat<T>();
    Issue(VectorInstruction{VectorOp::kWholeReduceMax, false, mask, repeatTime, OperandOf(dst, 1, dstRepStride),
                            OperandOf(src, srcBlkStride, srcRepStride), VectorOperand{}, Immediate{}, site});
}

}  // namespace AscendC
