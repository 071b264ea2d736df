// From the scores of windows to those of blocks, and from those to each token's best blocks. With r windows to a block:
//
//   score[b] = max of windows r b - 1 to r b + r - 1, or +inf for the first blocks and those up to the token's own
//
// A vector core takes one token's row at a time, in segments. The best so far stand in front of each new segment and
// the sort is stable, so a tie goes to the lower block.
#include "sorter.h"

namespace mindspeed_ops {
namespace {

class BlockSelector {
    static constexpr uint32_t kSegmentBlocks = Sorter::kLanes - kMaxChosenBlocks;
    static constexpr uint32_t kSegmentWindows = kMaxWindowsPerBlock * kRepeatFloats;

public:
    __aicore__ __inline__ BlockSelector(AscendC::TPipe& pipe, const SelectionPlan& plan)
        : plan_(plan),
          segment_(Least(kSegmentBlocks, kMaxWindowsPerBlock / Greatest(plan.windowsPerBlock, 1u) * kRepeatFloats)),
          sorter_(pipe),
          io_(pipe, kSegmentWindows + kPitchMultiple),
          windows_(AllocateFloats(pipe, kSegmentWindows + kPitchMultiple)),
          gathered_(AllocateFloats(pipe, kSegmentBlocks)),
          blockAt_(AllocateFloats(pipe, kSegmentBlocks).ReinterpretCast<int32_t>()),
          windowAt_(AllocateFloats(pipe, kSegmentBlocks).ReinterpretCast<int32_t>()) {
        AscendC::Muls(gathered_, sorter_.counting, ToFloat(plan.windowsPerBlock * sizeof(float)), kSegmentBlocks);
        AscendC::Cast(blockAt_, gathered_, AscendC::RoundMode::CAST_RINT, kSegmentBlocks);
    }

    __aicore__ __inline__ void Run() {
        TaskWalk<false> tasks(plan_.shape, kVectorsPerCube, 1);
        for (Task task; tasks.Next(task);) {
            const Range token = HalfOf(task.resident);
            if (!token.Empty()) Process(task, token.begin);
        }
    }

private:
    // The token's block, or -1 if it comes before every key.
    __aicore__ __inline__ int64_t OwnBlock(const Sequence& sequence, int64_t token) const {
        if (sequence.isPadding) return -1;
        const IdList lengths = ListOf(plan_.cacheLengths);
        int64_t cached = plan_.cacheLength;
        if (lengths.Present()) {
            cached = Clamp(lengths.At(sequence.index), 0, kUnbounded);
        } else if (plan_.keyOffsets.bytes != 0) {
            const int64_t keys = LengthOf(plan_.keyOffsets, sequence);
            if (keys < plan_.leastKeys) return -1;
            cached = keys - sequence.queries.Size();
        }
        return cached + token < 0 ? -1 : (cached + token) / plan_.blockSize;
    }

    __aicore__ __inline__ void Process(const Task& task, int64_t token) {
        const Sequence& sequence = task.sequence;
        const Matrix input{AddressOf(plan_.scores, 0, sequence.firstToken + token, task.keyHead), 0, plan_.scores.type};
        const Matrix result{AddressOf(plan_.result, 0, sequence.firstToken + token, task.keyHead), 0,
                            plan_.result.type};
        const int64_t own = OwnBlock(sequence, token);
        const int64_t blocks = plan_.topk > 0 ? Least(own + 1, plan_.blocks) : plan_.blocks;
        uint32_t best = 0;
        for (int64_t first = 0; first < blocks; first += segment_) {
            const uint32_t count = Least<int64_t>(blocks - first, segment_), lanes = RoundUp(count, kRepeatFloats);
            const Floats values = sorter_.scores[best];
            if (plan_.windowsPerBlock == 0) {
                io_.Read(values, input.From(0, first), TileOf(1, count));
            } else {
                Pool(values, input, {first, first + count}, own < 0 ? 0 : Least(sequence.keys.Size(), plan_.width));
                if (own >= 0) sorter_.Fill(values, count, {0, plan_.initBlocks - first}, kInfinity);
                sorter_.Fill(values, count, {own - plan_.localBlocks - first, own + 1 - first}, kInfinity);
            }
            if (plan_.topk == 0) {
                io_.Write(result.From(0, first), values, TileOf(1, count));
                continue;
            }
            sorter_.Fill(values, lanes, {count, lanes}, -kInfinity);
            sorter_.MakeSortable(values, lanes);
            AscendC::Adds(sorter_.labels[best], sorter_.counting, ToFloat(first), static_cast<int32_t>(lanes));
            const uint32_t all = best + lanes;
            sorter_.Sort(all, best = Least(all, RoundUp(plan_.topk, kRepeatFloats)));
        }
        if (plan_.topk > 0) WriteInOrder(result, Least<int64_t>(blocks, plan_.topk));
    }

    // A window past either end stands for the nearest one, which changes no maximum.
    __aicore__ __inline__ void Pool(const Floats& maxima, const Matrix& input, const Range& blocks, int64_t windows) {
        const int64_t ratio = plan_.windowsPerBlock, first = ratio * blocks.begin - 1;
        const int32_t count = blocks.Size();
        const Range read = Range{first, ratio * blocks.end}.Within({0, windows});
        AscendC::Duplicate(maxima, -kInfinity, count);
        if (read.Empty()) return;
        const int32_t reached = Least<int64_t>(count, CeilDiv(read.end - first, ratio));
        io_.Read(windows_, input.From(0, read.begin), TileOf(1, read.Size()));
        for (int64_t window = first; window <= first + ratio; ++window) {
            constexpr int32_t kBytes = sizeof(float);
            AscendC::Adds(windowAt_, blockAt_, static_cast<int32_t>(window - read.begin) * kBytes, reached);
            AscendC::Mins(windowAt_, windowAt_, static_cast<int32_t>(read.Size() - 1) * kBytes, reached);
            if (window < 0) AscendC::Maxs(windowAt_, windowAt_, 0, reached);
            AscendC::Gather(gathered_, windows_, windowAt_.ReinterpretCast<uint32_t>(), 0, reached);
            AscendC::Max(maxima, maxima, gathered_, reached);
        }
    }

    // The sort falls, so it gets the negated numbers.
    __aicore__ __inline__ void WriteInOrder(const Matrix& result, uint32_t chosen) {
        const Floats& negated = sorter_.scores;
        const int32_t sorted = RoundUp(chosen, kRepeatFloats), topk = plan_.topk;
        if (chosen > 0) {
            AscendC::Muls(negated, sorter_.labels, -1.0f, sorted);
            sorter_.Fill(negated, sorted, {chosen, sorted}, -kInfinity);
            sorter_.Sort(sorted, sorted);
        }
        sorter_.Fill(negated, topk, {chosen, topk}, 1.0f);
        AscendC::Muls(negated, negated, -1.0f, topk);
        const Integers numbers = io_.out.AllocTensor<int32_t>();
        AscendC::Cast(numbers, negated, AscendC::RoundMode::CAST_RINT, topk);
        SendIntegers(io_, result.data, numbers, topk);
    }

    const SelectionPlan& plan_;
    // The blocks of a segment: whole repeats.
    uint32_t segment_;
    Sorter sorter_;
    RowIo io_;
    Floats windows_;
    Floats gathered_;
    // Offsets in bytes: of each block's windows, and of one among them.
    Integers blockAt_;
    Integers windowAt_;
};

}  // namespace
}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedInfllmSelect(mindspeed_ops::SelectionPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::BlockSelector(pipe, plan).Run();
    }
}

void mindspeed_catlass_infllm_select(const mindspeed_ops::SelectionPlan* plan, uint32_t blocks, void* stream) {
    MindspeedInfllmSelect<<<blocks, nullptr, stream>>>(*plan);
}
