// Kimi delta attention: the gated delta rule with a gate for each channel of k, so S = diag(exp(g)) S.
//
// It has the delta rule's stages, scans and inverse; see delta_rule.cpp. G, gamma and delta have a row for each token,
// and D no longer factors out of a pair's product: (Q K^T) D stands for the sum over c of q[i, c] k[j, c] D[i, j, c].
#include "../delta_rule/scan.h"
#include "channel_decay.h"
#include "gradients.h"
#include "prepare.h"

template <typename Stage>
__global__ __mix__(1, 2) void MindspeedKda(mindspeed_ops::DeltaPlan plan) {
    AscendC::TPipe pipe;
    mindspeed_ops::Pipeline<Stage>(plan).Run(pipe);
}

__global__ __mix__(1, 2) void MindspeedKdaScan(mindspeed_ops::DeltaPlan plan) {
    AscendC::TPipe pipe;
    mindspeed_ops::Scan<mindspeed_ops::ChannelDecay>(plan).Run(pipe);
}

void mindspeed_catlass_kda(const mindspeed_ops::DeltaPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    if (plan->stage == DeltaStage::kPrepare) {
        MindspeedKda<KdaPrepare><<<blocks, nullptr, stream>>>(*plan);
    } else if (plan->stage == DeltaStage::kGradients) {
        MindspeedKda<KdaGradients><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedKdaScan<<<blocks, nullptr, stream>>>(*plan);
    }
}
