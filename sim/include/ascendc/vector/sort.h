// Sorting into (score, index) pairs, the highest score first. Equal scores keep their order.
#pragma once

#include "ascendc/vector/operands.h"

namespace AscendC {

template <typename T>
struct MrgSortSrcList {
    MrgSortSrcList(const LocalTensor<T>& first, const LocalTensor<T>& second, const LocalTensor<T>& third,
                   const LocalTensor<T>& fourth)
        : src1(first), src2(second), src3(third), src4(fourth) {}

    LocalTensor<T> src1, src2, src3, src4;
};

struct MrgSort4Info {
    MrgSort4Info(const uint16_t lengths[4], bool suspends, uint16_t valid, mindspeed_sim::Field repeats)
        : elementLengths{lengths[0], lengths[1], lengths[2], lengths[3]},
          ifExhaustedSuspension(suspends),
          validBit(valid),
          repeatTimes(repeats) {}

    uint16_t elementLengths[4];
    bool ifExhaustedSuspension;
    uint16_t validBit;
    mindspeed_sim::Field repeatTimes;
};

// Each repeat sorts the next 32 scores.
template <typename T>
void Sort32(const LocalTensor<T>& dst, const LocalTensor<T>& scores, const LocalTensor<uint32_t>& indices,
            int32_t repeatTime, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireFloat<T>();
    Issue(VectorInstruction{VectorOp::kSort32, false, 32, repeatTime, OperandOf(dst), OperandOf(scores, 1, 4),
                            OperandOf(indices, 1, 4), Immediate{}, site});
}

// Each repeat merges the next four sorted lists. sim/ has only the form that the chip can repeat.
template <typename T>
void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& src, const MrgSort4Info& params, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireFloat<T>();
    const Field length = params.elementLengths[0];
    const LocalTensor<T> lists[] = {src.src1, src.src2, src.src3, src.src4};
    bool repeatable = params.validBit == 15 && !params.ifExhaustedSuspension;
    for (int64_t list = 1; list < kMergedLists; ++list) {
        const auto gap = TensorAccess::Address(lists[list]).at - TensorAccess::Address(lists[list - 1]).at;
        repeatable &= params.elementLengths[list] == length && gap == length * Field{sizeof(SortEntry)};
    }
    if (!repeatable)
        Fault("MrgSort: illegal lists: repeats need four whole lists of one length, one after the other", site);
    if (length * kMergedLists > kMaxSortEntries) Fault("MrgSort: sim/ merges lists of up to 32 entries", site);
    // Four lists of this length take as many blocks.
    Issue(VectorInstruction{VectorOp::kMrgSort, false, length * kMergedLists, params.repeatTimes,
                            OperandOf(dst, 1, length), OperandOf(src.src1, 1, length), VectorOperand{}, Immediate{},
                            site});
}

}  // namespace AscendC
