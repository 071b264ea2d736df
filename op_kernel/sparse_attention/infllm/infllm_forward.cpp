// InfLLM's stage 2: attention over the blocks of 64 keys that each token has chosen for each key head.
//
// A task keeps the heads of one token resident, and loops over its blocks, which infllm_lists.cpp has sorted. The
// shapes, and the work of the cube and the vector cores, are those of dense attention.
#include "../../attention/cube.h"
#include "../../attention/softmax.h"
#include "sources.h"

__global__ __mix__(1, 2) void MindspeedInfllmAttention(mindspeed_ops::SparseForwardPlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kForward, ChosenBlocks>, OnlineSoftmax<ChosenBlocks>>(
        plan.attention, ChosenBlocks{plan.attention, plan.lists});
}

void mindspeed_catlass_infllm_forward(const mindspeed_ops::SparseForwardPlan* plan, uint32_t blocks, void* stream) {
    MindspeedInfllmAttention<<<blocks, nullptr, stream>>>(*plan);
}
