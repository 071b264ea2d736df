// Tasks, their steps, and the pipeline that takes each step through a block's three cores.
//
// A task keeps a Q tile of one key head resident, and loops over KV tiles. For dk and dv it keeps a KV tile resident,
// and loops over Q tiles. So one task sums each result, in a fixed order. A source, such as AllVisible, gives the inner
// loop its range.
#pragma once

#include "../common/cube/cross_core.h"
#include "../common/cube/workspace.h"
#include "sequences.h"

namespace mindspeed_ops {

struct Task {
    Sequence sequence;
    int64_t keyHead;
    // These rows or keys count from the start of the sequence.
    Range resident;
    // This index counts the tiles of all sequences.
    int64_t tile;
    int64_t split;
    // This tells whether it is one of the plan's whole tasks.
    bool isWhole;
};

// Which of `count` takes a turn, if they go back and forth. That evens out a cost that falls steadily.
__aicore__ __inline__ int64_t BackAndForth(int64_t turn, int64_t count) {
    return turn / count % 2 == 0 ? turn % count : count - 1 - turn % count;
}

// This block's tasks. The longest of a causal sequence come first.
template <bool keysResident>
class TaskWalk {
public:
    __aicore__ __inline__ TaskWalk(const AttentionShape& shape, int64_t resident, int64_t splits,
                                   int64_t wholeTasks = 0)
        : shape_(shape), sequences_(shape), resident_(resident), splits_(splits), wholeTasks_(wholeTasks) {}

    __aicore__ __inline__ bool Next(Task& task) {
        const int64_t turn = NextTurn(), past = Greatest<int64_t>(turn - wholeTasks_, 0);
        const int64_t index = turn - past + past / splits_, tile = index / shape_.keyHeads;
        while (tile >= tiles_.end) {
            if (!sequences_.Next()) return false;
            all_ = AllOf(sequences_.Current());
            tiles_ = {tiles_.end, tiles_.end + (all_.Empty() ? 0 : CeilDiv(all_.Size(), resident_))};
        }
        const int64_t begin = all_.begin + resident_ * (keysResident ? tile - tiles_.begin : tiles_.end - 1 - tile);
        const Range resident{begin, Least(begin + resident_, all_.end)};
        task = {sequences_.Current(), index % shape_.keyHeads, resident, tile, past % splits_, turn < wholeTasks_};
        return true;
    }

private:
    __aicore__ __inline__ int64_t NextTurn() {
        const int64_t blocks = AscendC::GetBlockNum(), first = turn_++ * blocks;
        return first + BackAndForth(first + BlockIndex(), blocks);
    }

    __aicore__ __inline__ Range AllOf(const Sequence& sequence) const {
        if (keysResident) return {0, sequence.keys.Size()};
        const Range tokens =
            Range{shape_.firstToken - sequence.firstToken, shape_.endToken - sequence.firstToken}.Within(
                {0, sequence.queries.Size()});
        return {tokens.begin * shape_.group, tokens.end * shape_.group};
    }

    const AttentionShape& shape_;
    AttentionSequences sequences_;
    int64_t resident_;
    int64_t splits_;
    int64_t wholeTasks_;
    int64_t turn_ = 0;
    // These two belong to the current sequence.
    Range all_{};
    Range tiles_{};
};

// This source's inner loop covers all that the resident tile sees, or is seen by.
template <bool keysResident>
struct AllVisible {
    static constexpr bool kKeysResident = keysResident;
    const AttentionPlan& plan;

    // The mask is over places in the inner loop if they are keys, and over true rows otherwise.
    __aicore__ __inline__ Visibility VisibilityOf(const Task& task) const {
        return Visibility::Of(plan.shape, task.sequence);
    }

    // These are the places of a task's inner loop.
    __aicore__ __inline__ Range InnerLoop(const Task& task) const {
        const Visibility visibility = VisibilityOf(task);
        return keysResident ? visibility.RowsOf(task.resident, task.sequence.queries.Size() * plan.shape.group)
                            : visibility.KeysOf(task.resident, task.sequence.keys.Size());
    }

    // The keys or rows at the start of these places, as far as they follow each other.
    __aicore__ __inline__ Range Piece(const Task&, const Range& places) const { return places; }
};

struct Step : Task {
    // A task whose inner loop is empty still has one step.
    Range innerTile;
    bool first;
    bool last;
    // Each counts round the steps in flight: one with every step, and one with every task.
    uint32_t slot;
    uint32_t taskSlot;
};

// This vector core's half.
__aicore__ __inline__ Range HalfOf(const Range& range) {
    const Range half = EvenSlice(range.Size(), VectorIndex(), kVectorsPerCube);
    return {range.begin + half.begin, range.begin + half.end};
}

// A step's scores as [rows, keys] in floats. The vector cores write each row's 16-bit weights over its start.
__aicore__ __inline__ Matrix ScoresOf(const AttentionPlan& plan, uint32_t slot, int64_t keys) {
    return SlotOf(plan.scores, slot, RoundUp(keys, kRepeatFloats), kFloat32);
}

__aicore__ __inline__ Matrix WeightsOver(const Matrix& scores, FloatType type) {
    return {scores.data, 2 * scores.width, type};
}

__aicore__ __inline__ Matrix SumsOf(const AttentionPlan& plan, uint32_t slot, uint32_t channels) {
    return SlotOf(plan.sums, slot, RoundUp(channels, kPitchMultiple), kFloat32);
}

// A step has four stages: Score (Q K^T) on the cube, Softmax on the vector cores, ProductPv on the cube, and Collect on
// the vector cores. The first two run ahead of the others, across tasks too. A slot needs no flag to be freed: by the
// time that it comes round, the three flags have put its last reader behind.
template <typename Source, typename Worker>
class StepPipeline {
public:
    __aicore__ __inline__ StepPipeline(const AttentionPlan& plan, const Source& source, Worker& worker)
        : plan_(plan),
          source_(source),
          worker_(worker),
          tasks_(plan.shape, plan.resident, plan.splits, plan.wholeTasks) {}

    __aicore__ __inline__ void Run() {
        const uint32_t depth = plan_.stepsInFlight;
        Step steps[kMaxStepsInFlight];
        uint32_t begun = 0, ended = 0;
        for (bool more = true; more || ended < begun;) {
            more = more && Advance();
            if (more) {
                next_.slot = begun++ % depth;
                Begin(steps[next_.slot] = next_);
            }
            if (begun - ended == depth || (!more && ended < begun)) End(steps[ended++ % depth]);
        }
    }

private:
    __aicore__ __inline__ bool Advance() {
        next_.first = rest_.Empty();
        stepsOfTask_ = next_.first ? 0 : stepsOfTask_ + 1;
        if (next_.first) {
            if (!tasks_.Next(next_)) return false;
            next_.taskSlot = (next_.taskSlot + 1) % plan_.stepsInFlight;
            const Range all = source_.InnerLoop(next_);
            const int64_t splits = next_.isWhole ? 1 : plan_.splits;
            const int64_t share = CeilDiv(Greatest<int64_t>(all.Size(), 0), splits * kRepeatFloats) * kRepeatFloats;
            rest_ = all.Within({all.begin + next_.split * share, all.begin + (next_.split + 1) * share});
        }
        next_.innerTile = {rest_.begin, Clamp(rest_.end, rest_.begin, rest_.begin + StepLength())};
        rest_.begin = next_.innerTile.end;
        next_.last = rest_.Empty();
        return true;
    }

    // Long steps start at places that differ from task to task. Blocks that kept in step would all want the L2 cache at
    // once, and then all leave it idle. For the same reason, and to fill the pipeline, the launch's first tasks begin
    // with short steps. The tasks' numbers decide, so the bits do not depend on the cores.
    __aicore__ __inline__ int64_t StepLength() const {
        constexpr int64_t kPhases = 4, kFirstStep = 256;
        if (!plan_.hasLongSteps) return plan_.step;
        const int64_t index = next_.tile * plan_.shape.keyHeads + next_.keyHead;
        const int64_t turn = next_.isWhole ? index : index * plan_.splits + next_.split;
        if (turn < kMaxCubeCores && stepsOfTask_ < 3 + turn % 6)
            return Least<int64_t>(kFirstStep << stepsOfTask_, kMaxInnerTile);
        const int64_t phase = (next_.tile + next_.keyHead) * (kLongStep / kPhases);
        const int64_t length = kLongStep - (rest_.begin + phase) % kLongStep;
        const bool isLong = length == kLongStep && rest_.Size() >= length &&
                            source_.VisibilityOf(next_).SeesAll(next_.resident, {rest_.begin, rest_.begin + length});
        return isLong ? length : Least<int64_t>(length, kMaxInnerTile);
    }

    __aicore__ __inline__ void Begin(const Step& step) {
        if constexpr (Worker::kOnCube) {
            if (!step.innerTile.Empty()) worker_.Score(step);
            scored_.SetAfterWrites();
        } else {
            scored_.Wait();
            worker_.Softmax(step);
            // A core that has written nothing must still be done with what it has read.
            Order<AscendC::HardEvent::V_MTE3>();
            softmaxDone_.SetAfterWrites();
        }
    }

    __aicore__ __inline__ void End(const Step& step) {
        if constexpr (Worker::kOnCube) {
            softmaxDone_.Wait();
            if (!step.innerTile.Empty()) worker_.ProductPv(step);
            productDone_.SetAfterWrites();
        } else {
            productDone_.Wait();
            worker_.Collect(step);
        }
    }

    const AttentionPlan& plan_;
    const Source& source_;
    Worker& worker_;
    TaskWalk<Source::kKeysResident> tasks_;
    const CrossCoreFlag scored_{0};
    const CrossCoreFlag softmaxDone_{1};
    const CrossCoreFlag productDone_{2};
    Step next_{};
    // This is what is left of the current task's inner loop.
    Range rest_{};
    int64_t stepsOfTask_ = 0;
};

// The body of every attention kernel.
template <typename Cube, typename Vector, typename Plan, typename Source>
__aicore__ __inline__ void RunSteps(const Plan& plan, const Source& source) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        Cube cube(pipe, plan, source);
        StepPipeline<Source, Cube>(plan, source, cube).Run();
        cube.Close();
    } else {
        Vector vector(pipe, plan, source);
        StepPipeline<Source, Vector>(plan, source, vector).Run();
    }
}

}  // namespace mindspeed_ops
