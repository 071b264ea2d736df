// The steps of the backward in one pass, and the pipeline that takes each through a block's three cores.
//
// A share is cut into tasks of a few tiles of rows, and the keys that a task sees into steps. A tile of scores that is
// masked throughout is left out of every stage.
#pragma once

#include "shares.h"

namespace mindspeed_ops {

__aicore__ __inline__ uint32_t CountTiles(const Range& range) {
    return CeilDiv(range.Size(), kTileSide);
}

__aicore__ __inline__ Range TileOfRange(const Range& range, uint32_t index) {
    return range.Within({range.begin + index * kTileSide, range.begin + (index + 1) * kTileSide});
}

// `resident` has the task's rows, `innerTile` the step's keys, and `tile` counts the block's tasks.
struct OnePassStep : Step {
    // Each tile of rows sees these keys, over all the task's steps.
    Range seen[kMaxTilesAcross];
    bool startsStrip;
    // This tells whether the task is the last of a strip that this block has to itself.
    bool finishesStrip;
    // The share's earlier steps have written no sums from this key on.
    int64_t freshKeys;

    __aicore__ __inline__ Range Rows(uint32_t rowTile) const { return TileOfRange(resident, rowTile); }
    __aicore__ __inline__ Range Keys(uint32_t keyTile) const { return TileOfRange(innerTile, keyTile); }

    // Tiles past the last see nothing.
    __aicore__ __inline__ bool Sees(uint32_t rowTile, uint32_t keyTile) const {
        return rowTile < CountTiles(resident) && !seen[rowTile].Within(Keys(keyTile)).Empty();
    }
};

// The cube writes a tile of S or dP here, in one piece, and the vector cores write P or dS over the start of each row.
class ScoreTile {
public:
    __aicore__ __inline__ ScoreTile(const AttentionPlan& plan, const OnePassPlan& pass, const OnePassStep& step,
                                    uint32_t rowTile, uint32_t keyTile, uint32_t operand) {
        // S - lse needs float16's precision, and dP - delta bfloat16's range.
        const FloatType type = !pass.subtractsOnCube ? kFloat32 : operand == 0 ? kFloat16 : kBFloat16;
        scores = SlotOf(plan.scores, 2 * step.slot + operand, kTileSide, type)
                     .From(rowTile * plan.step + keyTile * kTileSide, 0);
        scores.width = RoundUp(step.Keys(keyTile).Size(), kRepeatFloats);
        weights = {scores.data, pass.subtractsOnCube ? scores.width : 2 * scores.width, plan.q.type};
    }

    Matrix scores;
    Matrix weights;
};

// A row has lse / scale in its first block, and delta in its second. Each is in three parts that add up to it.
constexpr uint32_t kStatisticParts = 3;

__aicore__ __inline__ Matrix StatisticPartsOf(const OnePassPlan& pass, uint32_t taskSlot) {
    return SlotOf(pass.statistics, taskSlot, kStatisticsFloats, kBFloat16);
}

// A tile of equal rows, whose product with those parts is -lse / scale for operand 0, and -delta for operand 1.
__aicore__ __inline__ Matrix SelectorOf(const OnePassPlan& pass, uint32_t operand) {
    return StatisticPartsOf(pass, 2 + operand);
}

class StepWalk {
public:
    __aicore__ __inline__ StepWalk(const AttentionPlan& plan, const OnePassPlan& pass)
        : plan_(plan), pass_(pass), strips_(plan.shape, pass), stretch_(strips_.StretchOf(BlockIndex())) {}

    __aicore__ __inline__ bool Next(OnePassStep& step) {
        next_.freshKeys = Greatest(next_.freshKeys, next_.innerTile.end);
        next_.first = keys_.Empty();
        if (next_.first && !NextTask()) return false;
        // Steps of nearly equal length keep the cube from waiting for the vector cores.
        const int64_t left = Greatest<int64_t>(keys_.Size(), 1);
        const int64_t length = RoundUp(CeilDiv(left, CeilDiv(left, plan_.step)), kTileSide);
        next_.innerTile = keys_.Empty() ? Range{} : keys_.Within({keys_.begin, keys_.begin + length});
        keys_.begin += length;
        next_.last = keys_.Empty();
        next_.slot ^= 1;
        step = next_;
        return true;
    }

private:
    // The short task comes first, where a causal one sees the fewest keys.
    __aicore__ __inline__ bool NextTask() {
        while (rows_.Empty()) {
            if (!strips_.Next() || strips_.Costs().begin >= stretch_.end) return false;
            rows_ = strips_.RowsIn(stretch_);
            const Task strip = strips_.Current();
            next_.sequence = strip.sequence;
            next_.keyHead = strip.keyHead;
            next_.startsStrip = rows_.begin == strips_.FirstRow();
            next_.freshKeys = 0;
        }
        next_.resident = {rows_.begin, rows_.begin + (rows_.Size() - 1) % plan_.resident + 1};
        rows_.begin = next_.resident.end;
        next_.finishesStrip = rows_.Empty() && strips_.IsWholeIn(stretch_);
        next_.taskSlot = ++next_.tile % 2;
        const uint32_t tiles = CountTiles(next_.resident);
        for (uint32_t tile = 0; tile < tiles; ++tile)
            next_.seen[tile] = KeysSeen(plan_.shape, pass_, next_.sequence, next_.Rows(tile));
        keys_ = {next_.seen[0].begin, next_.seen[tiles - 1].end};
        return true;
    }

    const AttentionPlan& plan_;
    const OnePassPlan& pass_;
    Strips strips_;
    const Range stretch_;
    OnePassStep next_{};
    // These are what is left of the current share, and of the current task.
    Range rows_{};
    Range keys_{};
};

// A step has five stages. Prepare is only for a task's first step, and Collect for its last.
//
//   vector cores    Prepare(i + 1)   Softmax(i)        Collect(i - 1)
//   cube            Score(i)         Products(i - 1)
//
// Two slots of each kind are enough, and need no flag to be freed: when one comes round, the flags of the stages in
// between have put its last reader behind.
template <typename Worker>
__aicore__ __inline__ void RunOnePass(Worker& worker, const AttentionPlan& plan, const OnePassPlan& pass) {
    const CrossCoreFlag prepared{0}, scored{1}, softmaxDone{2}, productsDone{3};
    constexpr int64_t kInFlight = 3;
    OnePassStep steps[kInFlight];
    StepWalk walk(plan, pass);
    for (int64_t turn = 0, count = 0; turn < count + kInFlight - 1; ++turn) {
        if (turn == count && walk.Next(steps[turn % kInFlight])) ++count;
        const OnePassStep* next = turn < count ? &steps[turn % kInFlight] : nullptr;
        const OnePassStep* current = turn >= 1 && turn <= count ? &steps[(turn - 1) % kInFlight] : nullptr;
        const OnePassStep* previous = turn >= 2 ? &steps[(turn - 2) % kInFlight] : nullptr;
        if constexpr (Worker::kOnCube) {
            if (current != nullptr) {
                if (current->first) prepared.Wait();
                worker.Score(*current);
                scored.SetAfterWrites();
            }
            if (previous != nullptr) {
                softmaxDone.Wait();
                worker.Products(*previous);
                if (previous->last) productsDone.SetAfterWrites();
            }
        } else {
            if (next != nullptr && next->first) {
                worker.Prepare(*next);
                prepared.SetAfterWrites();
            }
            if (current != nullptr) {
                scored.Wait();
                worker.Softmax(*current);
                // A core that has written nothing must still be done with what it has read.
                Order<AscendC::HardEvent::V_MTE3>();
                softmaxDone.SetAfterWrites();
            }
            if (previous != nullptr && previous->last) {
                productsDone.Wait();
                worker.Collect(*previous);
            }
        }
    }
}

}  // namespace mindspeed_ops
