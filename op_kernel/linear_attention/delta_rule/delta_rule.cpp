// The gated delta rule in chunks of 64 tokens. For each token:
//
//   S = exp(g) S        S += k (beta (v - S^T k))^T        o = scale S^T q
//
// The forward is Prepare and Scan. The backward runs those again unless their results were kept, and then Scan in
// reverse and ChunkGradients. Each is one launch, and has its own file in delta_rule/; task.h names the symbols.
#include "gradients.h"
#include "key_products.h"
#include "prepare.h"
#include "scan.h"

template <typename Stage>
__global__ __mix__(1, 2) void MindspeedDeltaRule(mindspeed_ops::DeltaPlan plan) {
    AscendC::TPipe pipe;
    mindspeed_ops::Pipeline<Stage>(plan).Run(pipe);
}

__global__ __mix__(1, 2) void MindspeedDeltaScan(mindspeed_ops::DeltaPlan plan) {
    AscendC::TPipe pipe;
    mindspeed_ops::Scan<mindspeed_ops::TokenDecay>(plan).Run(pipe);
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
        case DeltaStage::kReverseScan:
            MindspeedDeltaScan<<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kGradients:
            MindspeedDeltaRule<ChunkGradients><<<blocks, nullptr, stream>>>(*plan);
            break;
    }
}
