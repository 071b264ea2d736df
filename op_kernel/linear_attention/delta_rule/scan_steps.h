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
    bool reverse;

    __aicore__ __inline__ bool Exists() const { return cols > 0; }
    __aicore__ __inline__ bool Enters() const { return reverse ? task.chunk.last : task.chunk.first; }
    __aicore__ __inline__ bool Leaves() const { return reverse ? task.chunk.first : task.chunk.last; }
    // The backward runs the forward scan again for its states alone.
    __aicore__ __inline__ bool UsesQueries() const { return reverse || task.plan->values.o != 0; }

    // The floats that a sequence is entered with, and those that it leaves behind. Either may be absent.
    __aicore__ __inline__ Matrix Entering() const {
        const DeltaPlan& plan = *task.plan;
        return Own(task.SequenceState(reverse ? plan.gradients.finalState : plan.values.initialState));
    }

    __aicore__ __inline__ Matrix Leaving() const {
        const DeltaPlan& plan = *task.plan;
        return Own(task.SequenceState(reverse ? plan.gradients.initialState : plan.values.finalState));
    }

    // This tells whether anything needs the state after this chunk.
    __aicore__ __inline__ bool GoesOn() const { return task.Rows() > 0 && (!Leaves() || Leaving().Present()); }

    // The gradients use this 16-bit copy, if states are kept.
    __aicore__ __inline__ Matrix KeptState() const {
        if (task.plan->kept.states == 0 || (Enters() && !Entering().Present())) return {};
        return Own(reverse ? task.DNextState() : task.State());
    }

    // This is the copy for the cube. A write to a kept state misses the cache, which a scan that `hurries` cannot wait
    // for.
    __aicore__ __inline__ Matrix RoundedState(bool hurries) const {
        return KeptState().Present() && !hurries ? KeptState()
                                                 : SlotOf(task.plan->scan.state, way, cols, task.plan->type);
    }

    __aicore__ __inline__ Matrix Increment() const { return SlotOf(task.plan->scan.increment, way, cols, kFloat32); }
    __aicore__ __inline__ Matrix Keys() const { return task.Rounded(task.plan->scan.keys, task.plan->keyDim); }
    __aicore__ __inline__ Matrix Queries() const { return task.Rounded(task.plan->scan.queries, task.plan->keyDim); }
    __aicore__ __inline__ Parts<Matrix> Betas() const { return task.InParts(task.plan->scan.betas, kDeltaChunk); }
    __aicore__ __inline__ bool BetasHaveLowPart() const { return task.plan->betaType != task.plan->type; }
    __aicore__ __inline__ Matrix Own(const Matrix& allColumns) const { return allColumns.From(0, col); }
};

// How a launch shares out its scans. It depends on how many sequences have tokens, which only the device knows.
struct ScanShape {
    uint32_t cols;
    uint32_t ways;
    // An empty sequence passes on its state, or the gradient of that.
    bool withEmpty;

    __aicore__ __inline__ explicit ScanShape(const DeltaPlan& plan)
        : cols(plan.scanCols), withEmpty(plan.values.finalState != 0 || plan.gradients.initialState != 0) {
        // With more scans than this for each block, their number makes little difference.
        constexpr int64_t kMany = 12;
        const int64_t blocks = AscendC::GetBlockNum(),
                      each = plan.valueHeads * (plan.scansForward + plan.scansBackward);
        int64_t heads = 0;
        for (SequenceWalk walk(At(plan.cuSeqlens), plan.sequences, {0, plan.sequences.tokens}, false);
             !walk.Done() && heads < kMany * blocks; walk.Advance())
            heads += walk.Tokens().Empty() ? 0 : each;
        // The columns do not mix, and narrower ones step faster, so they may fill blocks that would be idle.
        while (cols > kLeastScanCols && heads * CeilDiv(plan.valueDim, cols / 2) <= blocks) cols /= 2;
        // Three ways keep a block busy. A fourth takes room from the buffers, but saves a scan from running alone.
        const int64_t scans = Greatest<int64_t>(CeilDiv(heads * CeilDiv(plan.valueDim, cols), blocks), 1);
        ways = scans < 3 ? static_cast<uint32_t>(scans) : scans % 3 == 1 && scans < kMany ? kMaxScanWays : 3;
    }

    // With few ways, the time is that of the round trip between the cores, and not that of their work.
    __aicore__ __inline__ bool Hurries() const { return ways < 3; }
};

// The ways take turns, each with one sequence's chunks after another's.
class ScanSteps {
public:
    __aicore__ __inline__ ScanSteps(const DeltaPlan& plan, const ScanShape& shape)
        : plan_(plan), shape_(shape), parts_(CeilDiv(plan.valueDim, shape.cols)), way_(shape.ways - 1) {
        const int64_t each = plan.valueHeads * parts_, blocks = AscendC::GetBlockNum();
        forward_ = plan.scansForward ? each : 0;
        const ChunkOrder order{
            ChunkOrder::kInSequence, kDeltaChunk, forward_ + (plan.scansBackward ? each : 0), 1, 1, forward_,
            shape.withEmpty};
        for (uint32_t way = 0; way < shape.ways; ++way)
            walks_[way] =
                ChunkWalk(At(plan.cuSeqlens), plan.sequences, order, way * blocks + BlockIndex(), shape.ways * blocks);
    }

    __aicore__ __inline__ ScanStep Next() {
        for (uint32_t tried = 0; tried < shape_.ways; ++tried) {
            way_ = (way_ + 1) % shape_.ways;
            if (walks_[way_].Done()) continue;
            Chunk chunk = walks_[way_].Current();
            walks_[way_].Advance();
            const bool reverse = chunk.head >= forward_;
            const uint32_t col = static_cast<uint32_t>(chunk.head % parts_) * shape_.cols;
            chunk.head = chunk.head / parts_ % plan_.valueHeads;
            slot_ = (slot_ + 1) % (shape_.ways + kScanSlotsAhead);
            return {{&plan_, chunk, slot_}, way_, col, Least(shape_.cols, plan_.valueDim - col), reverse};
        }
        return {};
    }

private:
    const DeltaPlan& plan_;
    ScanShape shape_;
    int64_t parts_;
    // A sequence has this many scans that run forward, and they come first.
    int64_t forward_;
    ChunkWalk walks_[kMaxScanWays];
    uint32_t way_;
    uint32_t slot_ = 0;
};

}  // namespace mindspeed_ops
