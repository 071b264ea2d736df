// The cube's side of the scans. See scan.h. A step's operands reach L1 while the step before it is multiplied, and R
// goes from L0C straight back to L1, so the only wait within a step is for its state.
#pragma once

#include "../../common/cube/tile_multiplier.h"
#include "scan_steps.h"

namespace mindspeed_ops {

class ScanCube {
public:
    __aicore__ inline ScanCube(AscendC::TPipe& pipe, const DeltaPlan& plan)
        : plan_(plan),
          shape_(plan),
          l1_(pipe, kStages * kStageElements),
          operands_(pipe),
          tiles_(pipe, l1_, plan.type) {
        for (Stage& stage : stages_) {
            stage.keys = l1_.Allocate(kDeltaChunk, kMaxDeltaDim);
            stage.queries = l1_.Allocate(kDeltaChunk, kMaxDeltaDim);
            stage.writes = l1_.Allocate(kDeltaChunk, kMaxDeltaDim);
            stage.scores = l1_.Allocate(kDeltaChunk, kDeltaChunk);
            stage.betas.high = l1_.Allocate(kDeltaChunk, kDeltaChunk);
            stage.betas.low = l1_.Allocate(kDeltaChunk, kDeltaChunk);
            stage.tokens = l1_.Allocate(kDeltaChunk, kMaxScanCols);
            stage.residuals = l1_.Allocate(kDeltaChunk, kMaxScanCols);
            stage.state = l1_.Allocate(kScanStateFloats / kMaxScanCols, kMaxScanCols);
        }
    }

    __aicore__ inline void Run() {
        ScanSteps steps(plan_, shape_);
        ScanStep step{};
        uint32_t stage = 0;
        // The first turn has no step yet, and only loads.
        for (ScanStep next = steps.Next(); step.Exists() || next.Exists(); step = next, next = steps.Next()) {
            const bool multiplies = step.task.Rows() > 0;
            if (multiplies) BeginResiduals(step, stage);
            kStateReady.Wait();
            if (multiplies) LoadState(step, stage);
            const uint32_t nextStage = next.task.Rows() > 0 ? LoadOperands(next) : stage;
            if (multiplies) MultiplyIncrement(step, stages_[stage]);
            if (step.Exists()) kIncrementReady.SetAfterWrites();
            if (multiplies) MultiplyOutputs(step, stage);
            stage = nextStage;
        }
        operands_.Close();
        tiles_.Close();
    }

private:
    struct Stage {
        L1Buffer keys, queries, writes, scores;
        Parts<L1Buffer> betas;
        // V and R, or in reverse dO and dR.
        L1Buffer tokens, residuals;
        L1Buffer state;
    };

    static constexpr uint32_t kStages = 2;
    static constexpr uint32_t kStageElements =
        kDeltaChunk * (3 * kMaxDeltaDim + 3 * kDeltaChunk + 2 * kMaxScanCols) + kScanStateFloats;
    static_assert(kStages * kStageElements <= L1::kElements, "the stages must fit L1");

    __aicore__ inline uint32_t LoadOperands(const ScanStep& step) {
        const Task& task = step.task;
        const uint32_t n = task.Rows(), index = operands_.BeginFill();
        const Stage& stage = stages_[index];
        l1_.Load(stage.tokens.As(n, step.cols), step.Own(step.reverse ? task.DO() : task.V()));
        l1_.Load(stage.keys.As(n, plan_.keyDim), step.Keys());
        l1_.Load(stage.writes.As(n, plan_.keyDim), task.Writes());
        if (!step.reverse) l1_.Load(stage.betas.high.As(n, n), step.Betas().high);
        if (!step.reverse && step.BetasHaveLowPart()) l1_.Load(stage.betas.low.As(n, n), step.Betas().low);
        if (step.UsesQueries()) {
            l1_.Load(stage.queries.As(n, plan_.keyDim), step.Queries());
            l1_.Load(stage.scores.As(n, n), task.Scores());
        }
        operands_.EndFill(index);
        return index;
    }

    // The term that needs no state.
    __aicore__ inline void BeginResiduals(const ScanStep& step, uint32_t index) {
        const Stage& stage = stages_[index];
        const uint32_t n = step.task.Rows();
        const L1Matrix tokens = stage.tokens.As(n, step.cols);
        operands_.BeginDrain(index);
        tiles_.Multiply(step.reverse ? stage.scores.As(n, n).Transposed() : stage.betas.high.As(n, n), tokens,
                        {true, false});
        if (!step.reverse && step.BetasHaveLowPart()) tiles_.Multiply(stage.betas.low.As(n, n), tokens, {false, false});
    }

    __aicore__ inline void LoadState(const ScanStep& step, uint32_t index) {
        l1_.Load(stages_[index].state.As(plan_.keyDim, step.cols), step.RoundedState(shape_.Hurries()));
        operands_.EndFill(index);
        operands_.BeginDrain(index);
    }

    __aicore__ inline void MultiplyIncrement(const ScanStep& step, const Stage& stage) {
        const Task& task = step.task;
        const uint32_t n = task.Rows(), keyDim = plan_.keyDim;
        const L1Matrix keys = stage.keys.As(n, keyDim), writes = stage.writes.As(n, keyDim);
        const L1Matrix residuals = stage.residuals.As(n, step.cols);
        const bool reverse = step.reverse;
        tiles_.Multiply(reverse ? writes : keys, stage.state.As(keyDim, step.cols), {false, true});
        tiles_.StoreToL1(residuals, step.Own(reverse ? task.DResiduals() : task.Residuals()));
        if (reverse && step.GoesOn())
            tiles_.Multiply(stage.queries.As(n, keyDim).Transposed(), stage.tokens.As(n, step.cols), {true, false});
        tiles_.AwaitL1();
        if (!step.GoesOn()) return;
        tiles_.Multiply((reverse ? keys : writes).Transposed(), residuals, {!reverse, true});
        tiles_.Store(step.Increment());
    }

    __aicore__ inline void MultiplyOutputs(const ScanStep& step, uint32_t index) {
        const Stage& stage = stages_[index];
        const uint32_t n = step.task.Rows();
        if (!step.reverse && step.UsesQueries()) {
            tiles_.Multiply(stage.queries.As(n, plan_.keyDim), stage.state.As(plan_.keyDim, step.cols), {true, false});
            tiles_.Multiply(stage.scores.As(n, n), stage.residuals.As(n, step.cols), {false, true});
            tiles_.Store(step.Own(step.task.LikeV(plan_.values.o)));
        }
        operands_.EndDrain(index);
    }

    const DeltaPlan& plan_;
    ScanShape shape_;
    L1 l1_;
    L1Ring<kStages> operands_;
    TileMultiplier<kScanStateFloats> tiles_;
    Stage stages_[kStages];
};

}  // namespace mindspeed_ops
