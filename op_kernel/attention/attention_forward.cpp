// out = softmax(mask(cap(scale q k^T))) v, and each row's lse, over dense, packed or paged keys.
//
// q is [tokens, Hq, D], and k and v are [keys, Hk, D]. The cube does Q K^T and P V, and the vector cores the online
// softmax. A task keeps a Q tile of up to 256 rows resident, and loops over KV tiles of 1024 or 2048 keys, so only a
// few tiles of scores exist at once, in the L2 cache. With few tasks the keys are split, and a second launch combines
// the parts. schedule.h has the body.
#include "softmax.h"
#include "vllm_cube.h"

namespace mindspeed_ops {

// Joins the results of the splits of the keys, in their order: out = sum of exp(lse_s - lse) out_s.
class SplitCombiner {
public:
    __aicore__ __inline__ SplitCombiner(AscendC::TPipe& pipe, const ForwardPlan& plan)
        : plan_(plan),
          io_(pipe, RowIo::kOutFloats),
          outputs_(AllocateFloats(pipe, RowIo::kOutFloats + kBankSkewFloats)),
          part_(AllocateFloats(pipe, RowIo::kOutFloats)),
          scratch_(AllocateFloats(pipe, kRepeatFloats * kBlockFloats)),
          weights_(AllocateFloats(pipe, kMaxSplits * kRepeatFloats)),
          maxima_(AllocateFloats(pipe, kRepeatFloats)),
          totals_(AllocateFloats(pipe, kRepeatFloats)) {}

    __aicore__ __inline__ void Run() {
        // The splits of this walk are the bands of a task's rows.
        const int64_t bandRows = kVectorsPerCube * RowIo::BandRows(plan_.shape.valueDim);
        TaskWalk<false> tasks(plan_.shape, plan_.resident, CeilDiv(plan_.resident, bandRows), plan_.wholeTasks);
        for (Task task; tasks.Next(task);) {
            const int64_t first = task.resident.begin + task.split * bandRows;
            if (task.isWhole || first >= task.resident.end) continue;
            const Range rows = HalfOf(task.resident.Within({first, first + bandRows}));
            if (!rows.Empty()) Combine(QueryRows(plan_.shape, task, rows));
        }
    }

private:
    __aicore__ __inline__ void Combine(const HeadRows& rows) {
        const int32_t count = rows.rows.Size();
        const Tile tile = TileOf(count, plan_.shape.valueDim);
        HeadTensor lse = plan_.splitLse, out = plan_.splitOut;
        AscendC::Duplicate(maxima_, kLowest, count);
        for (uint32_t split = 0; split < plan_.splits; ++split, lse.address += plan_.splitLseStride * sizeof(float)) {
            io_.ReadEach(weights_[split * kRepeatFloats], lse, rows);
            AscendC::Max(maxima_, maxima_, weights_[split * kRepeatFloats], count);
        }
        AscendC::Duplicate(totals_, 0.0f, count);
        AscendC::Duplicate(outputs_, 0.0f, tile.Count());
        for (uint32_t split = 0; split < plan_.splits; ++split, out.address += plan_.splitOutStride * sizeof(float)) {
            const Floats weights = weights_[split * kRepeatFloats];
            AscendC::Sub(weights, weights, maxima_, count);
            AscendC::Exp(weights, weights, count);
            AscendC::Add(totals_, totals_, weights, count);
            Spread(scratch_, weights, tile);
            io_.Read(part_, out, rows, tile.cols);
            Elementwise<Arithmetic::kMulAdd>(Full(outputs_, tile), Full(part_, tile), PerRow(scratch_), tile);
        }
        FindLse(maxima_, totals_, scratch_, count, -kInfinity);
        Invert(totals_, scratch_, count);
        io_.WriteEach(plan_.lse, maxima_, rows);
        Spread(scratch_, totals_, tile);
        Scale(outputs_, PerRow(scratch_), tile);
        WriteOut(io_, plan_, outputs_, part_, rows);
    }

    const ForwardPlan& plan_;
    RowIo io_;
    Floats outputs_;
    Floats part_;
    Floats scratch_;
    // A repeat for each split.
    Floats weights_;
    Floats maxima_;
    Floats totals_;
};

}  // namespace mindspeed_ops

template <typename Loader>
__global__ __mix__(1, 2) void MindspeedAttention(mindspeed_ops::ForwardPlan plan) {
    using namespace mindspeed_ops;
    using Source = AllVisible<false>;
    RunSteps<AttentionCube<Pass::kForward, Source, Loader>, OnlineSoftmax<Source>>(plan, Source{plan});
}

__global__ __mix__(1, 2) void MindspeedAttentionCombine(mindspeed_ops::ForwardPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::SplitCombiner(pipe, plan).Run();
    }
}

void mindspeed_catlass_attention_forward(const mindspeed_ops::ForwardLaunch* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    using Rows = RowLoader<AllVisible<false>>;
    switch (plan->stage) {
        case ForwardStage::kAttend:
            MindspeedAttention<Rows><<<blocks, nullptr, stream>>>(plan->attention);
            break;
        case ForwardStage::kAttendVllmPages:
            MindspeedAttention<VllmLoader><<<blocks, nullptr, stream>>>(plan->attention);
            break;
        case ForwardStage::kCombineSplits:
            MindspeedAttentionCombine<<<blocks, nullptr, stream>>>(plan->attention);
            break;
    }
}
