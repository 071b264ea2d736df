// A hyper-connection's weights, and its collapse of the streams. For each token, with x [N, D] taken as one row:
//
//   mixes = phi x / sqrt(mean(x^2) + eps)
//   pre, post, comb = Sinkhorn(mixes)
//   h_in = the sum of pre[i] * x[i]
//
// The forward is SplitPhi and Collapse. The backward starts from dpre[i] = dh_in . x[i], which mhc_post's gradient
// kernel gives, and is Coefficients and Gradients. Each is one launch, and has its own file. The cube does the products
// with phi [2N + N^2, N D], and the vector cores the rest.
#include "coefficients.h"
#include "collapse.h"
#include "gradients.h"

template <typename Stage>
__global__ __mix__(1, 2) void MindspeedMhc(mindspeed_ops::MhcPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        Stage::RunCube(pipe, plan);
    } else {
        Stage::RunVector(pipe, plan);
    }
}

void mindspeed_catlass_mhc(const mindspeed_ops::MhcPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    switch (plan->stage) {
        case MhcStage::kSplitPhi:
            MindspeedMhc<SplitPhi><<<blocks, nullptr, stream>>>(*plan);
            break;
        case MhcStage::kCollapse:
            MindspeedMhc<Collapse><<<blocks, nullptr, stream>>>(*plan);
            break;
        case MhcStage::kCoefficients:
            MindspeedMhc<Coefficients><<<blocks, nullptr, stream>>>(*plan);
            break;
        case MhcStage::kGradients:
            MindspeedMhc<Gradients><<<blocks, nullptr, stream>>>(*plan);
            break;
    }
}
