// The gradients of InfLLM's stage 2, in the two passes of attention/gradients.h.
//
// For dq, a task loops over one token's blocks, as in the forward. For dk and dv, infllm_lists.cpp inverts the lists;
// then a task keeps a block resident, and loops over the tokens that chose it in their order. So however many those
// are, the bits never vary.
#include "../../attention/cube.h"
#include "../../attention/gradients.h"
#include "sources.h"

template <typename Source>
__global__ __mix__(1, 2) void MindspeedInfllmAttentionGrad(mindspeed_ops::SparseBackwardPlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kGradient, Source>, ScoreGradients<Source>>(plan.attention,
                                                                             Source{plan.attention, plan.lists});
}

void mindspeed_catlass_infllm_backward(const mindspeed_ops::SparseBackwardPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    if (plan->keysResident) {
        MindspeedInfllmAttentionGrad<Choosers><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedInfllmAttentionGrad<ChosenBlocks><<<blocks, nullptr, stream>>>(*plan);
    }
}
