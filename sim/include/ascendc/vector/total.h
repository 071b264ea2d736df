// Reductions of a whole tensor to one value. CANN builds them from those of reduce.h, and so does sim/.
#pragma once

#include "ascendc/vector/reduce.h"

namespace mindspeed_sim {

struct Total {
    AscendC::ReduceType type;
    VectorOperand dst;
    VectorOperand src;
    LocalAddress scratch;
    // As in a VectorInstruction.
    bool counted;
    Field lanes;
    Field repeats;
    bool withIndex;
    Site site;
};

MINDSPEED_SIM_API void Issue(const Total& total);

template <AscendC::ReduceType type, typename T>
void IssueTotal(const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<T>& src,
                const AscendC::LocalTensor<T>& scratch, bool counted, Field lanes, Field repeats, Field repeatStride,
                bool withIndex, Site site) {
    RequireType<T, float, half>();
    Issue(Total{type, OperandOf(dst), OperandOf(src, 1, repeatStride), TensorAccess::Address(scratch), counted, lanes,
                repeats, withIndex, site});
}

}  // namespace mindspeed_sim

#define MINDSPEED_SIM_OPERANDS const LocalTensor<T>&dst, const LocalTensor<T>&src, const LocalTensor<T>&sharedTmpBuffer
// With calIndex, the first index of the value follows it in dst, as an unsigned integer as wide as T.
#define MINDSPEED_SIM_EXTREME(Name, type)                                                                          \
    template <typename T>                                                                                          \
    void Name(MINDSPEED_SIM_OPERANDS, int32_t count, bool calIndex = false, MINDSPEED_SIM_SITE) {                  \
        mindspeed_sim::IssueTotal<ReduceType::type>(dst, src, sharedTmpBuffer, true, count, 1, 8, calIndex, site); \
    }                                                                                                              \
    template <typename T>                                                                                          \
    void Name(MINDSPEED_SIM_OPERANDS, mindspeed_sim::Mask mask, int32_t repeatTime, int32_t srcRepStride,          \
              bool calIndex = false, MINDSPEED_SIM_SITE) {                                                         \
        mindspeed_sim::IssueTotal<ReduceType::type>(dst, src, sharedTmpBuffer, false, mask.Lanes<true>(site),      \
                                                    repeatTime, srcRepStride, calIndex, site);                     \
    }

namespace AscendC {

MINDSPEED_SIM_EXTREME(ReduceMax, MAX)
MINDSPEED_SIM_EXTREME(ReduceMin, MIN)

// Adds the repeats' sums in order, in a register, and leaves sharedTmpBuffer alone. The scalar unit waits for it.
template <typename T>
void ReduceSum(MINDSPEED_SIM_OPERANDS, int32_t count, MINDSPEED_SIM_SITE) {
    mindspeed_sim::IssueTotal<ReduceType::SUM>(dst, src, sharedTmpBuffer, true, count, 1, 8, false, site);
}

template <typename T>
void ReduceSum(MINDSPEED_SIM_OPERANDS, mindspeed_sim::Mask mask, int32_t repeatTime, int32_t srcRepStride,
               MINDSPEED_SIM_SITE) {
    mindspeed_sim::IssueTotal<ReduceType::SUM>(dst, src, sharedTmpBuffer, false, mask.Lanes<true>(site), repeatTime,
                                               srcRepStride, false, site);
}

// What the last ReduceSum by count left in that register.
template <typename T>
T GetReduceRepeatSumSpr() {
    mindspeed_sim::RequireType<T, float, half>();
    return mindspeed_sim::CurrentCore().sum;
}

}  // namespace AscendC

#undef MINDSPEED_SIM_OPERANDS
#undef MINDSPEED_SIM_EXTREME
