// InfLLM's stage 2: attention over the blocks of 64 keys that each token has chosen for each key head.
//
// A first launch sorts the lists. For out and dq, a task keeps the heads of one token resident, and loops over its
// blocks. For dk and dv, two more launches invert the lists; then a task keeps a block resident, and loops over the
// tokens that chose it in their order. So however many those are, the bits never vary.
//
// The shapes, and the work of the cube and the vector cores, are those of dense attention. The vector cores make the
// lists.
#include "../../attention/cube.h"
#include "../../attention/gradients.h"
#include "../../attention/softmax.h"
#include "lists.h"

template <typename Kernel>
__global__ __mix__(1, 2) void MindspeedInfllmLists(mindspeed_ops::SparsePlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        Kernel(pipe, plan).Run();
    }
}

__global__ __mix__(1, 2) void MindspeedInfllmAttention(mindspeed_ops::SparsePlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kForward, ChosenBlocks>, OnlineSoftmax<ChosenBlocks>>(
        plan.attention, ChosenBlocks{plan.attention, plan.lists});
}

template <typename Source>
__global__ __mix__(1, 2) void MindspeedInfllmAttentionGrad(mindspeed_ops::SparsePlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kGradient, Source>, ScoreGradients<Source>>(plan.attention,
                                                                             Source{plan.attention, plan.lists});
}

void mindspeed_catlass_infllm_attention(const mindspeed_ops::SparsePlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    switch (plan->stage) {
        case SparseStage::kSortBlocks:
            MindspeedInfllmLists<BlockSorter><<<blocks, nullptr, stream>>>(*plan);
            break;
        case SparseStage::kForward:
            MindspeedInfllmAttention<<<blocks, nullptr, stream>>>(*plan);
            break;
        case SparseStage::kQueryGradient:
            MindspeedInfllmAttentionGrad<ChosenBlocks><<<blocks, nullptr, stream>>>(*plan);
            break;
        case SparseStage::kCountChoosers:
        case SparseStage::kListChoosers:
            MindspeedInfllmLists<ChooserFinder><<<blocks, nullptr, stream>>>(*plan);
            break;
        case SparseStage::kKeyGradient:
            MindspeedInfllmAttentionGrad<Choosers><<<blocks, nullptr, stream>>>(*plan);
            break;
    }
}
