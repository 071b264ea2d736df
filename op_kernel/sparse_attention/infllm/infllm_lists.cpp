// The vector kernels that make BlockLists. Their plans have a group of one, so a row is a token.
#include "sorter.h"
#include "sources.h"

namespace mindspeed_ops {

// Turns the caller's lists, which may hold anything, into BlockLists::blocks.
class BlockSorter {
    static constexpr uint32_t kMostLanes = kMaxChosenBlocks + kRepeatFloats;

public:
    __aicore__ __inline__ BlockSorter(AscendC::TPipe& pipe, const ListsPlan& plan)
        : plan_(plan.attention),
          lists_(plan.lists),
          lanes_(RoundUp(plan.lists.pitch, kRepeatFloats)),
          sorter_(pipe),
          io_(pipe, 2 * kMaxChosenBlocks),
          other_(AllocateFloats(pipe, kMostLanes)),
          nextAt_(AllocateFloats(pipe, kMostLanes).ReinterpretCast<int32_t>()),
          isLast_(AllocateBits(pipe, kMostLanes)) {
        AscendC::Muls(sorter_.labels, sorter_.counting, 4.0f, lanes_);
        AscendC::Cast(nextAt_, sorter_.labels, AscendC::RoundMode::CAST_RINT, lanes_);
    }

    __aicore__ __inline__ void Run() {
        TaskWalk<false> tasks(plan_.shape, kVectorsPerCube, 1);
        for (Task task; tasks.Next(task);) {
            const Range token = HalfOf(task.resident);
            if (token.Empty()) continue;
            Read(task, token.begin);
            Write(task, token.begin, SortVisible(task, token));
        }
    }

private:
    __aicore__ __inline__ void Read(const Task& task, int64_t token) {
        const BlockLists& lists = lists_;
        AscendC::Duplicate(sorter_.scores, -1.0f, lanes_);
        if (lists.width == 0) return;
        const int64_t first = task.sequence.index * lists.sequenceStride + task.keyHead * lists.headStride +
                              (task.sequence.queries.begin + token) * lists.width;
        const uint32_t words = lists.width * lists.given.bytes / sizeof(int32_t);
        io_.Fetch({At(lists.given.address) + first * lists.given.bytes, words, kFloat32}, TileOf(1, words));
        Bytes raw = io_.in.DeQue<uint8_t>();
        if (words == lists.width) {
            AscendC::Cast(sorter_.scores, raw.ReinterpretCast<int32_t>(), AscendC::RoundMode::CAST_NONE, lists.width);
        } else {
            AscendC::Cast(sorter_.scores, raw.ReinterpretCast<int64_t>(), AscendC::RoundMode::CAST_RINT, lists.width);
        }
        io_.in.FreeTensor(raw);
    }

    // The sort falls, so it gets the negated numbers. Leaves those in other_, and returns their count.
    __aicore__ __inline__ uint32_t SortVisible(const Task& task, const Range& token) {
        const Floats& negated = sorter_.scores;
        const Range keys = Visibility::Of(plan_.shape, task.sequence).KeysOf(token, task.sequence.keys.Size());
        const Range visible{keys.begin / kSparseBlock, Least(CeilDiv(keys.end, kSparseBlock), kMaxBlocks)};
        sorter_.KeepWithin(negated, lanes_, keys.Empty() || visible.Empty() ? Range{} : visible, kInfinity);
        AscendC::Muls(negated, negated, -1.0f, lanes_);
        sorter_.Sort(lanes_, lanes_);
        // Of equal entries only the last exceeds the next, and none that is -inf does.
        AscendC::Duplicate(negated[lanes_], -kInfinity, kBlockFloats);
        AscendC::Gather(other_, negated, nextAt_.ReinterpretCast<uint32_t>(), sizeof(float), lanes_);
        AscendC::Compare(isLast_, negated, other_, AscendC::CMPMODE::GT, lanes_);
        return Pack(other_, negated, isLast_, lanes_);
    }

    __aicore__ __inline__ void Write(const Task& task, int64_t token, uint32_t count) {
        sorter_.Fill(other_, lanes_, {count, lanes_}, ToFloat(count + 1));
        AscendC::Muls(other_, other_, -1.0f, lanes_);
        const Integers row = io_.out.AllocTensor<int32_t>();
        AscendC::Cast(row, other_, AscendC::RoundMode::CAST_RINT, lanes_);
        SendIntegers(io_, BlocksOf(plan_, lists_, task, token).data, row, lists_.pitch);
    }

    const AttentionPlan& plan_;
    const BlockLists& lists_;
    int32_t lanes_;
    Sorter sorter_;
    RowIo io_;
    Floats other_;
    // Each lane's offset in bytes.
    Integers nextAt_;
    Bits isLast_;
};

// Looks for each block in the lists of the tokens that can see it. A first launch counts, and a second writes the
// tokens after those of all earlier tasks, so no two cores need agree on anything.
class ChooserFinder {
    static constexpr uint32_t kEntries = 8192;

public:
    __aicore__ __inline__ ChooserFinder(AscendC::TPipe& pipe, const ListsPlan& plan)
        : plan_(plan.attention),
          lists_(plan.lists),
          writes_(plan.stage == ListsStage::kListChoosers),
          bandTokens_(kEntries / plan.lists.pitch),
          io_(pipe, kEntries),
          tokenOf_(AllocateFloats(pipe, kEntries).ReinterpretCast<int32_t>()),
          found_(AllocateFloats(pipe, kEntries / kBlockFloats + kRepeatFloats).ReinterpretCast<int32_t>()),
          matches_(AllocateBits(pipe, kEntries)) {
        const int32_t pitch = plan.lists.pitch, tokens = bandTokens_;
        AscendC::Duplicate(tokenOf_, 0, pitch);
        for (int32_t known = 1; known < tokens; known *= 2)
            AscendC::Adds(tokenOf_[known * pitch], tokenOf_, known, Least(known, tokens - known) * pitch);
    }

    __aicore__ __inline__ void Run() {
        const IdList counts = IntegersAt(lists_.counts, 0);
        TaskWalk<true> tasks(plan_.shape, kSparseBlock, 1);
        int64_t counted = 0, begin = 0;
        for (Task task; tasks.Next(task);) {
            const int64_t index = ChoosersIndex(plan_, task) + VectorIndex();
            while (writes_ && counted < index) begin += counts.At(counted++);
            const int64_t end = Find(task, begin);
            const Integers result = io_.out.AllocTensor<int32_t>();
            AscendC::Duplicate(result, static_cast<int32_t>(end), 2);
            if (writes_) AscendC::Duplicate(result, static_cast<int32_t>(begin), 1);
            const IdList dst = writes_ ? IntegersAt(lists_.bounds, 2 * index) : IntegersAt(lists_.counts, index);
            SendIntegers(io_, dst.data, result, 1 + writes_);
        }
    }

private:
    // Returns the place after the last token that it finds.
    __aicore__ __inline__ int64_t Find(const Task& task, int64_t place) {
        const Range all = AllVisible<true>{plan_}.InnerLoop(task);
        if (all.Empty()) return place;
        const Range tokens = HalfOf(all);
        const int64_t pitch = lists_.pitch;
        const int32_t block = task.resident.begin / kSparseBlock;
        // The first turn only fetches.
        for (int64_t token = tokens.begin - bandTokens_; token < tokens.end; token += bandTokens_) {
            const Range next = tokens.Within({token + bandTokens_, token + 2 * bandTokens_});
            if (!next.Empty())
                io_.Fetch({BlocksOf(plan_, lists_, task, next.begin).data, 0, kFloat32},
                          TileOf(1, next.Size() * pitch));
            if (token < tokens.begin) continue;
            const uint32_t entries = Least(bandTokens_, tokens.end - token) * pitch;
            Integers blocks = io_.in.DeQue<int32_t>();
            AscendC::Compares(matches_, blocks, block, AscendC::CMPMODE::EQ, RoundUp(entries, kRepeatFloats));
            io_.in.FreeTensor(blocks);
            const int32_t count = Pack(found_, tokenOf_, matches_, entries);
            if (writes_ && count > 0) {
                const Integers choosers = io_.out.AllocTensor<int32_t>();
                AscendC::Adds(choosers, found_, static_cast<int32_t>(token), count);
                SendIntegers(io_, IntegersAt(lists_.choosers, place).data, choosers, count);
            }
            place += count;
        }
        return place;
    }

    const AttentionPlan& plan_;
    const BlockLists& lists_;
    bool writes_;
    int64_t bandTokens_;
    RowIo io_;
    // Within a band, for each entry.
    Integers tokenOf_;
    Integers found_;
    Bits matches_;
};

}  // namespace mindspeed_ops

template <typename Kernel>
__global__ __mix__(1, 2) void MindspeedInfllmLists(mindspeed_ops::ListsPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        Kernel(pipe, plan).Run();
    }
}

void mindspeed_catlass_infllm_lists(const mindspeed_ops::ListsPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    if (plan->stage == ListsStage::kSortBlocks) {
        MindspeedInfllmLists<BlockSorter><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedInfllmLists<ChooserFinder><<<blocks, nullptr, stream>>>(*plan);
    }
}
