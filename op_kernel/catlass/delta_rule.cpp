// The gated delta rule in chunks of 64 tokens. For each token: S = exp(g) S; S += k (beta (v - S^T k))^T; o = scale S^T
// q.
//
// The forward is Prepare, Scan and ChunkOutput. The backward runs the first two again, and then ReverseScan and
// ChunkGradients. Each is one launch, and has its own file in delta_rule/; task.h names the symbols.
#include "delta_rule/gradients.h"
#include "delta_rule/output.h"
#include "delta_rule/prepare.h"
#include "delta_rule/reverse_scan.h"

template <typename Stage>
__global__ __mix__(1, 2) void MindspeedDeltaRule(mindspeed_ops::DeltaPlan plan) {
    AscendC::TPipe pipe;
    mindspeed_ops::Pipeline<Stage> pipeline(plan);
    if ASCEND_IS_AIC {
        pipeline.RunCube(pipe);
    } else {
        pipeline.RunVector(pipe);
    }
}

void mindspeed_catlass_delta_rule(const mindspeed_ops::DeltaPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    switch (plan->stage) {
        case DeltaStage::kKeyProducts:
            MindspeedDeltaRule<KeyProducts><<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kPrepare:
            MindspeedDeltaRule<Prepare><<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kScan:
            MindspeedDeltaRule<Scan><<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kOutput:
            MindspeedDeltaRule<ChunkOutput><<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kReverseScan:
            MindspeedDeltaRule<ReverseScan><<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kGradients:
            MindspeedDeltaRule<ChunkGradients><<<blocks, nullptr, stream>>>(*plan);
            break;
    }
}
