// out = softmax(mask(cap(scale q k^T))) v, and each row's lse, over dense, packed or paged keys.
//
// A task owns up to 256 rows and streams their keys 1024 or 2048 at a time, so only a few tiles of scores exist at
// once, in the L2 cache. With few tasks the keys are split, and a second launch combines the parts.
// attention/schedule.h has the body.
#include "combine.h"
#include "vllm_cube.h"

template <typename Loader>
__global__ __mix__(1, 2) void MindspeedAttention(mindspeed_ops::AttentionPlan plan) {
    using namespace mindspeed_ops;
    using Source = AllVisible<false>;
    RunSteps<AttentionCube<Pass::kForward, Source, Loader>, OnlineSoftmax<Source>>(plan, Source{plan});
}

__global__ __mix__(1, 2) void MindspeedAttentionCombine(mindspeed_ops::AttentionPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::SplitCombiner(pipe, plan).Run();
    }
}

void mindspeed_catlass_attention_forward(const mindspeed_ops::AttentionPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    using Rows = RowLoader<AllVisible<false>>;
    if (plan->stage == AttentionStage::kForward) {
        MindspeedAttention<Rows><<<blocks, nullptr, stream>>>(*plan);
    } else if (plan->stage == AttentionStage::kVllmForward) {
        MindspeedAttention<VllmLoader><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedAttentionCombine<<<blocks, nullptr, stream>>>(*plan);
    }
}
