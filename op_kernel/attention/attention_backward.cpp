// With P = exp(S - lse) and dS = P (dO v^T - delta): dq = scale dS k, dk = scale dS^T q, and dv = P^T dO.
//
// The shapes are the forward's. The cube does the products, and the vector cores P and dS.
//
// Usually one pass over Q tiles does the five products. It finishes dq, and each block adds its terms of dk and dv to
// floats of its own, which a second launch sums in order. one_pass/ has that code.
//
// Those floats grow with the keys, so the heads of a large call go in groups, and the keys of a long sequence in
// panels. If that is not enough, or if the rows are few, there are two passes after a launch for the rows' statistics.
// One keeps Q tiles resident for dq, and the other keeps KV tiles resident for dk and dv, and works out S and dS again.
//
// Either way no two blocks add to the same floats, so the bits do not vary from run to run.
#include "gradients.h"
#include "one_pass/cube.h"
#include "one_pass/vector.h"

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
        SpreadStatistics(statistics.scratch, lse, deltas, rows.Size());
        io.Write(StatisticsOf(plan, task).From(rows.begin, 0), statistics.scratch,
                 TileOf(rows.Size(), kStatisticsFloats));
    }
}

}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedAttentionOnePass(mindspeed_ops::BackwardLaunch plan) {
    using namespace mindspeed_ops;
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        OnePassCube cube(pipe, plan.attention, plan.onePass);
        RunOnePass(cube, plan.attention, plan.onePass);
        cube.Close();
    } else {
        OnePassVector vector(pipe, plan.attention, plan.onePass);
        RunOnePass(vector, plan.attention, plan.onePass);
    }
}

__global__ __mix__(1, 2) void MindspeedAttentionSumKeys(mindspeed_ops::BackwardLaunch plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::KeySummer(pipe, plan.attention, plan.onePass).Run();
    }
}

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
        case BackwardStage::kOnePass:
            MindspeedAttentionOnePass<<<blocks, nullptr, stream>>>(*plan);
            break;
        case BackwardStage::kSumKeys:
            MindspeedAttentionSumKeys<<<blocks, nullptr, stream>>>(*plan);
            break;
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
