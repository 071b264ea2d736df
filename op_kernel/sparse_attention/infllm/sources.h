// The attention body's inner loops for InfLLM: a token's chosen blocks, a block's choosers, or compressed keys.
#pragma once

#include "../../attention/schedule.h"
#include "plan.h"

namespace mindspeed_ops {

__aicore__ __inline__ IdList IntegersAt(uint64_t address, int64_t first) {
    return {At(address) + first * sizeof(int32_t), sizeof(int32_t)};
}

// A token's row of BlockLists::blocks. The token counts from the start of the task's sequence.
__aicore__ __inline__ IdList BlocksOf(const AttentionPlan& plan, const BlockLists& lists, const Task& task,
                                      int64_t token) {
    return IntegersAt(lists.blocks, (task.keyHead * plan.allQueries + task.sequence.firstToken + token) * lists.pitch);
}

// The first of the two places that a block's task has in BlockLists::counts.
__aicore__ __inline__ int64_t ChoosersIndex(const AttentionPlan& plan, const Task& task) {
    return (task.tile * plan.shape.keyHeads + task.keyHead) * kVectorsPerCube;
}

// Each entry of the list names a run of `size` keys or rows, and the places go through those runs. Neighbours join.
__aicore__ __inline__ Range PieceOfList(const IdList& list, int64_t size, const Range& places) {
    int64_t index = places.begin / size;
    const int64_t begin = list.At(index) * size + places.begin % size, most = begin + places.Size();
    int64_t end = begin - places.begin % size + size;
    while (end < most && list.At(++index) * size == end) end += size;
    return {begin, Least(end, most)};
}

// A task of this source has heads of one token. Only the first and the last block can be cut by the mask, so the loop
// leaves those keys out, and no score is masked.
struct ChosenBlocks {
    static constexpr bool kKeysResident = false;
    const AttentionPlan& plan;
    const BlockLists& lists;

    __aicore__ __inline__ Visibility VisibilityOf(const Task&) const { return {0, -kUnbounded, kUnbounded}; }

    __aicore__ __inline__ Range InnerLoop(const Task& task) const {
        const IdList blocks = Blocks(task);
        const int64_t count = -1 - blocks.At(lists.pitch - 1);
        if (count == 0) return {};
        const Range keys = AllVisible<false>{plan}.InnerLoop(task);
        return Range{keys.begin - blocks.At(0) * kSparseBlock,
                     keys.end - (blocks.At(count - 1) - (count - 1)) * kSparseBlock}
            .Within({0, count * kSparseBlock});
    }

    __aicore__ __inline__ Range Piece(const Task& task, const Range& places) const {
        return PieceOfList(Blocks(task), kSparseBlock, places);
    }

private:
    __aicore__ __inline__ IdList Blocks(const Task& task) const {
        return BlocksOf(plan, lists, task, task.resident.begin / plan.shape.group);
    }
};

// A task of this source has one block, and loops over the rows of the tokens that chose it, in their order.
struct Choosers {
    static constexpr bool kKeysResident = true;
    const AttentionPlan& plan;
    const BlockLists& lists;

    __aicore__ __inline__ Visibility VisibilityOf(const Task& task) const {
        return Visibility::Of(plan.shape, task.sequence);
    }

    __aicore__ __inline__ Range InnerLoop(const Task& task) const {
        const IdList bounds = IntegersAt(lists.bounds, 2 * ChoosersIndex(plan, task));
        return {bounds.At(0) * plan.shape.group, bounds.At(2 * kVectorsPerCube - 1) * plan.shape.group};
    }

    __aicore__ __inline__ Range Piece(const Task&, const Range& places) const {
        return PieceOfList(IntegersAt(lists.choosers, 0), plan.shape.group, places);
    }
};

// Of n windows with a stride of s, query i of Lq sees the first (i + 1) / s - 1 + n - trunc((Lq - s + 1) / s).
struct VisibleWindows {
    static constexpr bool kKeysResident = false;
    const AttentionPlan& plan;
    const WindowLayout& windows;

    __aicore__ __inline__ Visibility VisibilityOf(const Task& task) const {
        const Sequence& sequence = task.sequence;
        if (windows.stride == 0 || sequence.isPadding) return Visibility::Of(plan.shape, sequence);
        const int64_t count = sequence.keys.Size(), group = plan.shape.group;
        const IdList fine = ListOf(windows.fineOffsets);
        const bool isFine =
            fine.Present() && Clamp(fine.At(sequence.index), 0, kUnbounded) + count == fine.At(sequence.index + 1);
        const int64_t stride = isFine ? windows.fineStride : windows.stride;
        const int64_t queries = sequence.queries.Size();
        const int64_t prefill = windows.keyOffsets.bytes != 0 ? LengthOf(windows.keyOffsets, sequence) : queries;
        const int64_t lead = count - 1 - (prefill - stride + 1) / stride;
        return {stride * group, (stride * (1 - lead) - 1 - (prefill - queries)) * group, kUnbounded * group};
    }

    __aicore__ __inline__ Range InnerLoop(const Task& task) const {
        return {0, VisibilityOf(task).KeysOf(task.resident, Least(task.sequence.keys.Size(), windows.width)).end};
    }

    __aicore__ __inline__ Range Piece(const Task&, const Range& places) const { return places; }
};

}  // namespace mindspeed_ops
