// Assigns the logits to the blocks, in tasks of a few queries by a run of keys. A block's three cores walk the same.
#pragma once

#include "../../common/cube/cross_core.h"
#include "../../common/cube/workspace.h"
#include "../../common/vector/id_list.h"
#include "plan.h"

namespace mindspeed_ops {

__aicore__ __inline__ int64_t EntryOf(const MqaIndices& indices, int64_t index) {
    return IdList{At(indices.address), indices.bytes}.At(index);
}

// The keys that a query has logits for, whatever the bounds hold. It may be empty.
__aicore__ __inline__ Range SeenBy(const MqaLogitsPlan& plan, int64_t query) {
    const int64_t start = plan.starts.bytes == 0 ? 0 : EntryOf(plan.starts, query);
    const int64_t begin = Least(Greatest<int64_t>(start, 0), plan.keyCount);
    const int64_t later = plan.queriesPerEnd - 1 - query % plan.queriesPerEnd;
    const int64_t end = Greatest<int64_t>(EntryOf(plan.ends, query / plan.queriesPerEnd), 0) - later;
    return {begin, Greatest(begin, Least(Least(end, plan.keyCount), (plan.compressed ? begin : 0) + plan.width))};
}

struct MqaTask {
    Range queries;
    // The keys, and also the columns of the logits, that are this task's.
    Range span;
    // Its queries see these keys, counted from the start of a step.
    Range keys;
    // Its decoded queries lie in this slot.
    uint32_t querySlot;
};

class MqaScheduler {
public:
    __aicore__ __inline__ explicit MqaScheduler(const MqaLogitsPlan& plan) : plan_(plan), turn_(BlockIndex()) {}

    // Tasks of the same keys come together, and share them in the L2 cache.
    __aicore__ __inline__ bool Next(MqaTask& task) {
        const int64_t down = (plan_.queryCount - 1) / plan_.taskQueries + 1;
        const int64_t top = turn_ % down * plan_.taskQueries, left = turn_ / down * kMqaTaskKeys;
        if (left >= Greatest(plan_.compressed ? plan_.keyCount : 0, plan_.width)) return false;
        turn_ += AscendC::GetBlockNum();
        task.queries = {top, Least<int64_t>(top + plan_.taskQueries, plan_.queryCount)};
        task.span = {left, left + kMqaTaskKeys};
        task.keys = {task.span.end, 0};
        for (int64_t query = top; query < task.queries.end; ++query) {
            const Range seen = SeenBy(plan_, query).Within(task.span);
            if (seen.Empty()) continue;
            task.keys = {Least(task.keys.begin, seen.begin / kMqaStepKeys * kMqaStepKeys),
                         Greatest(task.keys.end, seen.end)};
        }
        // Each task with keys takes a slot of their ring at least, so that ring guards the queries too.
        if (!task.keys.Empty()) querySlot_ = (querySlot_ + 1) % kMqaSlots;
        task.querySlot = querySlot_;
        return true;
    }

private:
    const MqaLogitsPlan& plan_;
    int64_t turn_;
    uint32_t querySlot_ = 0;
};

// The steps of a block's tasks, one after another.
class MqaSteps {
public:
    __aicore__ __inline__ explicit MqaSteps(const MqaLogitsPlan& plan) : scheduler_(plan) {}

    __aicore__ __inline__ bool Next() {
        for (front_ += kMqaStepKeys; front_ >= task_.keys.end; front_ = task_.keys.begin) {
            if (!scheduler_.Next(task_)) return false;
        }
        return true;
    }

    __aicore__ __inline__ const MqaTask& Task() const { return task_; }
    __aicore__ __inline__ Range Keys() const { return task_.keys.Within({front_, front_ + kMqaStepKeys}); }

private:
    MqaScheduler scheduler_;
    MqaTask task_{};
    int64_t front_ = 0;
};

// Decoded keys go to the cube, and each head's scores come back.
struct MqaRings {
    __aicore__ __inline__ MqaRings() : keys(0, kMqaSlots), scores(2, kMqaSlots) {}

    __aicore__ __inline__ Matrix NextKeys(const MqaLogitsPlan& plan) {
        return SlotOf(plan.decodedKeys, keys.NextSlot(), plan.dim, kFloat16);
    }

    __aicore__ __inline__ Matrix NextScores(const MqaLogitsPlan& plan) {
        return SlotOf(plan.scores, scores.NextSlot(), kMqaStepKeys, kFloat32);
    }

    CrossCoreRing keys;
    CrossCoreRing scores;
};

__aicore__ __inline__ Matrix QueriesOf(const MqaLogitsPlan& plan, const MqaTask& task) {
    return SlotOf(plan.decodedQueries, task.querySlot, plan.dim, kFloat16);
}

}  // namespace mindspeed_ops
