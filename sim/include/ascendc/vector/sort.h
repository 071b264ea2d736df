// Sorting into (score, index) pairs, the highest score first. Equal scores keep their order.
#pragma once

#include "ascendc/vector/operands.h"

namespace AscendC {

template <typename T>
struct MrgSortSrcList {
    MrgSortSrcList() = default;
    MrgSortSrcList(const LocalTensor<T>& first, const LocalTensor<T>& second, const LocalTensor<T>& third,
                   const LocalTensor<T>& fourth)
        : src1(first), src2(second), src3(third), src4(fourth) {}

    LocalTensor<T> src1, src2, src3, src4;
};

struct MrgSort4Info {
    MrgSort4Info() = default;
    MrgSort4Info(const uint16_t lengths[4], bool suspends, uint16_t valid, mindspeed_sim::Field repeats)
        : elementLengths{lengths[0], lengths[1], lengths[2], lengths[3]},
          ifExhaustedSuspension(suspends),
          validBit(valid),
          repeatTimes(repeats) {}

    uint16_t elementLengths[4] = {};
    bool ifExhaustedSuspension = false;
    uint16_t validBit = 0;
    mindspeed_sim::Field repeatTimes = 1;
};

// Each repeat sorts the next 32 scores.
template <typename T>
void Sort32(const LocalTensor<T>& dst, const LocalTensor<T>& scores, const LocalTensor<uint32_t>& indices,
            int32_t repeatTime, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, float>();
    Issue(VectorInstruction{VectorOp::kSort32, false, 32, repeatTime, OperandOf(dst), OperandOf(scores, 1, 4),
                            OperandOf(indices, 1, 4), Immediate{}, site});
}

// Merges the two, three or four sorted lists that validBit names. Each further repeat takes the next four.
template <typename T>
void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& src, const MrgSort4Info& params, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, float>();
    if (params.validBit != 3 && params.validBit != 7 && params.validBit != 15)
        Fault("MrgSort: illegal lists: validBit is 3, 7 or 15", site);
    if (params.ifExhaustedSuspension) Fault("MrgSort: sim/ cannot stop at the end of a list", site);
    const LocalTensor<T> tensors[] = {src.src1, src.src2, src.src3, src.src4};
    SortedList lists[kMergedLists];
    Field entries = 0;
    for (int64_t i = 0; i < kMergedLists; ++i) {
        lists[i] = {TensorAccess::Address(tensors[i]), params.validBit >> i & 1 ? params.elementLengths[i] : 0};
        entries += lists[i].length;
    }
    if (params.repeatTimes > 1 && !AreAlikeAndAdjacent(lists))
        Fault("MrgSort: illegal lists: repeats need four whole lists of one length, one after the other", site);
    VectorInstruction merge{VectorOp::kMrgSort, false, entries, params.repeatTimes, OperandOf(dst), {}, {}, {}, site};
    merge.lists = lists;
    Issue(merge);
}

}  // namespace AscendC
