// With P = exp(S - lse) and dS = P (dO v^T - dO . O): dq = scale dS k, dk = scale dS^T q, and dv = P^T dO.
//
// After a launch for each row's statistics, one sweep owns keys for dk and dv. If the key heads are enough to fill the
// cores, it adds up dq too, in a few parts that each belong to one block. Otherwise a second sweep owns rows for dq,
// and works out S and dS again. Either way no two blocks add to one result, so the bits never vary.
#include "cube.h"
#include "gradients.h"
#include "parts.h"

template <typename Kernel>
__global__ __mix__(1, 2) void MindspeedAttentionRows(mindspeed_ops::AttentionPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        Kernel(pipe, plan).Run();
    }
}

template <typename Source>
__global__ __mix__(1, 2) void MindspeedAttentionGrad(mindspeed_ops::AttentionPlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kGradient, Source>, ScoreGradients<Source>>(plan, Source{plan});
}

void mindspeed_catlass_attention_backward(const mindspeed_ops::AttentionPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    using ByRows = AllVisible<false>;
    using ByKeys = AllVisible<true>;
    if (plan->stage == AttentionStage::kStatistics) {
        MindspeedAttentionRows<RowStatistics><<<blocks, nullptr, stream>>>(*plan);
    } else if (plan->stage == AttentionStage::kQueryGradient) {
        MindspeedAttentionGrad<ByRows><<<blocks, nullptr, stream>>>(*plan);
    } else if (plan->stage == AttentionStage::kKeyGradient) {
        MindspeedAttentionGrad<ByKeys><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedAttentionRows<DqParts><<<blocks, nullptr, stream>>>(*plan);
    }
}
