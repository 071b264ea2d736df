// InfLLM's stage 2: attention over the blocks of 64 keys that each token has chosen for each key head.
//
// A first launch sorts the lists. For out and dq, a task owns the heads of one token and streams its blocks. For dk and
// dv, two more launches turn the lists round; then a task owns a block, and streams the tokens that chose it in their
// order. So however many those are, the bits never vary.
#include "../../attention/cube.h"
#include "../../attention/gradients.h"
#include "../../attention/softmax.h"
#include "lists.h"

template <typename Kernel>
__global__ __mix__(1, 2) void MindspeedInfllmLists(mindspeed_ops::AttentionPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        Kernel(pipe, plan).Run();
    }
}

__global__ __mix__(1, 2) void MindspeedInfllmAttention(mindspeed_ops::AttentionPlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kForward, ChosenBlocks>, OnlineSoftmax<ChosenBlocks>>(plan, ChosenBlocks{plan});
}

template <typename Source>
__global__ __mix__(1, 2) void MindspeedInfllmAttentionGrad(mindspeed_ops::AttentionPlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kGradient, Source>, ScoreGradients<Source>>(plan, Source{plan});
}

void mindspeed_catlass_infllm_attention(const mindspeed_ops::AttentionPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    if (plan->stage == AttentionStage::kSortBlocks) {
        MindspeedInfllmLists<BlockSorter><<<blocks, nullptr, stream>>>(*plan);
    } else if (plan->stage == AttentionStage::kForward) {
        MindspeedInfllmAttention<<<blocks, nullptr, stream>>>(*plan);
    } else if (plan->stage == AttentionStage::kQueryGradient) {
        MindspeedInfllmAttentionGrad<ChosenBlocks><<<blocks, nullptr, stream>>>(*plan);
    } else if (plan->stage == AttentionStage::kKeyGradient) {
        MindspeedInfllmAttentionGrad<Choosers><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedInfllmLists<ChooserFinder><<<blocks, nullptr, stream>>>(*plan);
    }
}
