// The steps of a block's scans, in the order in which all three of its cores take them.
#pragma once

#include "../../common/cube/cross_core.h"
#include "task.h"

namespace mindspeed_ops {

// The vector cores have written a step's state, and the next step's operands. The cube has written a step's increment.
constexpr CrossCoreFlag kStateReady{0};
constexpr CrossCoreFlag kIncrementReady{1};

// One chunk of some columns of a state. "State" is dS' in the reverse scan, where a sequence is entered at its end.
struct ScanStep {
    // Its slot is that of the operands. It has no rows in an empty sequence.
    Task task;
    uint32_t way;
    uint32_t col;
    // There are no columns after the last step.
    uint32_t cols;

    __aicore__ __inline__ bool Exists() const { return cols > 0; }
    __aicore__ __inline__ bool Reverse() const { return task.plan->stage == DeltaStage::kReverseScan; }
    __aicore__ __inline__ bool Enters() const { return Reverse() ? task.chunk.last : task.chunk.first; }
    __aicore__ __inline__ bool Leaves() const { return Reverse() ? task.chunk.first : task.chunk.last; }
    // The backward runs the forward scan again for its states alone.
    __aicore__ __inline__ bool UsesQueries() const { return Reverse() || task.plan->values.o != 0; }

    // The floats that a sequence is entered with, and those that it leaves behind. Either may be absent.
    __aicore__ __inline__ Matrix Entering() const {
        const DeltaPlan& plan = *task.plan;
        return Own(task.SequenceState(Reverse() ? plan.gradients.finalState : plan.values.initialState));
    }

    __aicore__ __inline__ Matrix Leaving() const {
        const DeltaPlan& plan = *task.plan;
        return Own(task.SequenceState(Reverse() ? plan.gradients.initialState : plan.values.finalState));
    }

    // This tells whether anything needs the state after this chunk.
    __aicore__ __inline__ bool GoesOn() const { return task.Rows() > 0 && (!Leaves() || Leaving().Present()); }

    // The 16-bit copy for the cube, which the gradients use too if states are kept.
    __aicore__ __inline__ Matrix RoundedState() const {
        const DeltaPlan& plan = *task.plan;
        const bool kept = plan.kept.states != 0 && (!Enters() || Entering().Present());
        return kept ? Own(Reverse() ? task.DNextState() : task.State()) : SlotOf(plan.scan.state, way, cols, plan.type);
    }

    __aicore__ __inline__ Matrix Increment() const { return SlotOf(task.plan->scan.increment, way, cols, kFloat32); }
    __aicore__ __inline__ Matrix Keys() const { return task.Rounded(task.plan->scan.keys, task.plan->keyDim); }
    __aicore__ __inline__ Matrix Queries() const { return task.Rounded(task.plan->scan.queries, task.plan->keyDim); }
    __aicore__ __inline__ Parts<Matrix> Betas() const { return task.InParts(task.plan->scan.betas, kDeltaChunk); }
    __aicore__ __inline__ bool BetasHaveLowPart() const { return task.plan->betaType != task.plan->type; }
    __aicore__ __inline__ Matrix Own(const Matrix& allColumns) const { return allColumns.From(0, col); }
};

// The ways take turns, each with one sequence's chunks after another's.
class ScanSteps {
public:
    __aicore__ __inline__ explicit ScanSteps(const DeltaPlan& plan)
        : plan_(plan), parts_((plan.valueDim + plan.scanCols - 1) / plan.scanCols) {
        const bool reverse = plan.stage == DeltaStage::kReverseScan;
        const ChunkOrder order{reverse ? ChunkOrder::kBackward : ChunkOrder::kForward, kDeltaChunk,
                               plan.valueHeads * parts_, 1,
                               (reverse ? plan.gradients.initialState : plan.values.finalState) != 0};
        const int64_t blocks = AscendC::GetBlockNum();
        for (uint32_t way = 0; way < kDeltaWays; ++way)
            walks_[way] =
                ChunkWalk(At(plan.cuSeqlens), plan.sequences, order, way * blocks + BlockIndex(), kDeltaWays * blocks);
    }

    __aicore__ __inline__ ScanStep Next() {
        for (uint32_t tried = 0; tried < kDeltaWays; ++tried) {
            way_ = (way_ + 1) % kDeltaWays;
            if (walks_[way_].Done()) continue;
            Chunk chunk = walks_[way_].Current();
            walks_[way_].Advance();
            const uint32_t col = static_cast<uint32_t>(chunk.head % parts_) * plan_.scanCols;
            chunk.head /= parts_;
            slot_ = (slot_ + 1) % kScanOperandSlots;
            return {{&plan_, chunk, slot_}, way_, col, Least(plan_.scanCols, plan_.valueDim - col)};
        }
        return {};
    }

private:
    const DeltaPlan& plan_;
    int64_t parts_;
    ChunkWalk walks_[kDeltaWays];
    uint32_t way_ = kDeltaWays - 1;
    uint32_t slot_ = 0;
};

}  // namespace mindspeed_ops
