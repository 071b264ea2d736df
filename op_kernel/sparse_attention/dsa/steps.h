// The schedule of the kernels that gather listed rows. The blocks take the queries in turn, and cut each list into
// steps. In each turn, a block's cores work on three successive steps:
//
//   vector cores   gather the rows of step i   weigh the scores of step i - 1   finish the query of step i - 2
//   cube           score step i                sum over step i - 1
//
// Every piece is handed back again, so three flags order the pieces and also free their slots.
#pragma once

#include "../../common/cube/cross_core.h"
#include "../../common/cube/workspace.h"
#include "../../common/vector/id_list.h"
#include "plan.h"

namespace mindspeed_ops::dsa {

constexpr uint16_t kRowsReady = 0;
constexpr uint16_t kScoresReady = 1;
constexpr uint16_t kWeightsReady = 2;
constexpr uint16_t kSumsReady = 3;

struct Step {
    int64_t query;
    // These count the block's queries and its steps, and so choose the slots.
    uint32_t queryTurn;
    uint32_t turn;
    // This is step `index` of its query's `count`.
    uint32_t index;
    uint32_t count;
    // It has `rows` slots from `first` on, in whole repeats. Only `listRows` of them lie within the list's length.
    uint32_t first;
    uint32_t rows;
    uint32_t listRows;
    // Where the list's last key ends, and whether there is padding before that.
    uint32_t extent;
    bool hasHoles;

    __aicore__ __inline__ bool IsLast() const { return index + 1 == count; }
    __aicore__ __inline__ bool HasPadding() const { return hasHoles || first + rows > extent; }

    // Another step of the same query. An empty list has one step, of nothing but padding.
    __aicore__ __inline__ Step Sibling(const GatherPlan& plan, uint32_t other) const {
        Step step = *this;
        step.turn = turn - index + other;
        step.index = other;
        step.first = other * plan.stepRows;
        step.rows = Least(plan.stepRows, RoundUp(Greatest(extent, 1u) - step.first, kRepeatFloats));
        step.listRows = Least(step.rows, plan.lists.length - step.first);
        return step;
    }
};

class StepWalk {
public:
    __aicore__ __inline__ explicit StepWalk(const GatherPlan& plan)
        : plan_(plan), nextQuery_(plan.lists.firstQuery + BlockIndex()) {}

    __aicore__ __inline__ bool Next() {
        if (step_.index + 1 < step_.count) {
            step_ = step_.Sibling(plan_, step_.index + 1);
            return true;
        }
        if (nextQuery_ >= plan_.lists.endQuery) return false;
        const IdList extents{At(plan_.lists.extents), sizeof(int32_t)};
        step_.query = nextQuery_;
        step_.extent = extents.At(2 * nextQuery_);
        step_.hasHoles = extents.At(2 * nextQuery_ + 1) < step_.extent;
        step_.count = CeilDiv(Greatest(step_.extent, 1u), plan_.stepRows);
        step_.index = 0;
        ++step_.queryTurn;
        ++step_.turn;
        step_ = step_.Sibling(plan_, 0);
        nextQuery_ += AscendC::GetBlockNum();
        return true;
    }

    __aicore__ __inline__ const Step& Current() const { return step_; }

private:
    const GatherPlan& plan_;
    int64_t nextQuery_;
    Step step_{};
};

__aicore__ __inline__ Matrix RowsOf(const GatherPlan& plan, const Step& step) {
    return SlotOf(plan.rows, step.turn % kRowSlots, RoundUp(plan.dim, kPitchMultiple), plan.type);
}

// Part 0 is S, and part 1 dP.
__aicore__ __inline__ Matrix ScoresOf(const GatherPlan& plan, const Step& step, uint32_t part = 0) {
    return SlotOf(plan.scores, step.turn % plan.scores.slots, step.rows, kFloat32).From(part * plan.heads, 0);
}

// Part 0 is what multiplies the rows, P or dS. In attention's backward, part 1 is P.
__aicore__ __inline__ Matrix WeightsOf(const GatherPlan& plan, const Step& step, uint32_t part = 0) {
    return SlotOf(plan.weights, step.turn % plan.weights.slots, step.rows, plan.type).From(part * plan.heads, 0);
}

__aicore__ __inline__ Matrix SumsOf(const GatherPlan& plan, const Step& step) {
    const uint32_t slot = (plan.backward ? step.queryTurn : step.turn) % plan.sums.slots;
    return SlotOf(plan.sums, slot, RoundUp(plan.backward ? plan.dim : plan.valueDim, kPitchMultiple), kFloat32);
}

// One query's heads in a tensor [queries, heads, width].
__aicore__ __inline__ Matrix HeadsOf(const GatherPlan& plan, uint64_t address, int64_t query, int64_t width,
                                     FloatType type) {
    return Matrix{At(address), width, type}.From(query * plan.heads, 0);
}

}  // namespace mindspeed_ops::dsa
