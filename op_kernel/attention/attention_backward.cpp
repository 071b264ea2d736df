// With P = exp(S - lse) and dS = P (dO v^T - delta): dq = scale dS k, dk = scale dS^T q, and dv = P^T dO.
//
// After a launch for each row's statistics, one pass keeps KV tiles resident for dk and dv, and another keeps Q tiles
// resident for dq. No two blocks add to one result, so the bits never vary.
//
// The shapes are the forward's. The cube does the products, and the vector cores P and dS.
#include "cube.h"
#include "gradients.h"
#include "statistics.h"

namespace mindspeed_ops {

__aicore__ __inline__ void WriteStatistics(AscendC::TPipe& pipe, const BackwardPlan& plan) {
    RowIo io(pipe, RowIo::kOutFloats);
    const RowStatistics statistics{plan, io, AllocateFloats(pipe, RowIo::kOutFloats + kBankSkewFloats),
                                   AllocateFloats(pipe, RowIo::kOutFloats),
                                   AllocateFloats(pipe, kRepeatFloats * kRepeatFloats)};
    const Floats lse = AllocateFloats(pipe, kRepeatFloats), deltas = AllocateFloats(pipe, kRepeatFloats);
    const int64_t bandRows = RowIo::BandRows(plan.shape.valueDim);
    TaskWalk<false> tasks(plan.shape, kVectorsPerCube * bandRows, 1);
    for (Task task; tasks.Next(task);) {
        const Range rows = HalfOf(task.resident);
        if (rows.Empty()) continue;
        statistics.Find(lse, deltas, task, rows, bandRows);
        const AscendC::BrcbRepeatParams everyOtherBlock(2, 16);
        const uint8_t repeats = CeilDiv(rows.Size(), kBlockFloats);
        AscendC::Brcb(statistics.scratch, lse, repeats, everyOtherBlock);
        AscendC::Brcb(statistics.scratch[kBlockFloats], deltas, repeats, everyOtherBlock);
        io.Write(StatisticsOf(plan, task).From(rows.begin, 0), statistics.scratch,
                 TileOf(rows.Size(), kStatisticsFloats));
    }
}

}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedAttentionStatistics(mindspeed_ops::BackwardPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::WriteStatistics(pipe, plan);
    }
}

template <typename Source>
__global__ __mix__(1, 2) void MindspeedAttentionGrad(mindspeed_ops::BackwardPlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kGradient, Source>, ScoreGradients<Source>>(plan, Source{plan});
}

void mindspeed_catlass_attention_backward(const mindspeed_ops::BackwardLaunch* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    using ByRows = AllVisible<false>;
    using ByKeys = AllVisible<true>;
    switch (plan->stage) {
        case BackwardStage::kStatistics:
            MindspeedAttentionStatistics<<<blocks, nullptr, stream>>>(plan->attention);
            break;
        case BackwardStage::kQueryGradient:
            MindspeedAttentionGrad<ByRows><<<blocks, nullptr, stream>>>(plan->attention);
            break;
        case BackwardStage::kKeyGradient:
            MindspeedAttentionGrad<ByKeys><<<blocks, nullptr, stream>>>(plan->attention);
            break;
    }
}
