// Kimi delta attention: the gated delta rule with a gate for each channel of k, so S = diag(exp(g)) S.
//
// It has the delta rule's stages, scans and inverse; see delta_rule.cpp, whose shapes and split between cube and vector
// cores it shares. g is [tokens, Hv, K]. G, gamma and delta have a row for each token, and D no longer factors out of a
// pair's product: (Q K^T) D stands for the sum over c of q[i, c] k[j, c] D[i, j, c].
#include "../delta_rule/scan.h"
#include "gradients.h"
#include "prepare.h"

namespace mindspeed_ops {

// The scans' decay, with a gate for each channel.
class ChannelDecay {
public:
    __aicore__ __inline__ explicit ChannelDecay(AscendC::TPipe& pipe)
        : gamma_(AllocateSquare(pipe)),
          betas_(AllocateFloats(pipe, kScanTokens)),
          whole_(AllocateFloats(pipe, kMaxDeltaDim / kVectorsPerCube * kBlockFloats)) {}

    __aicore__ __inline__ void Read(TileIo& io, const Task& task, const Range& tokens) {
        io.Read(betas_, task.BetaRow(), {0, tokens.begin, 1, static_cast<uint32_t>(tokens.Size()), kScanTokens});
    }

    __aicore__ __inline__ Floats Betas() const { return betas_; }

    __aicore__ __inline__ Operand Gamma(TileIo& io, const Task& task, const Tile& band) const {
        ReadGamma(io, task, band);
        return Full(gamma_, band);
    }

    __aicore__ __inline__ Operand Whole(TileIo& io, const Task& task, const Range& channels) const {
        const uint32_t count = static_cast<uint32_t>(channels.Size());
        ReadGamma(io, task, {task.Rows() - 1, channels.begin, 1, count, count});
        Spread(whole_, gamma_, {0, 0, count, 1, 1});
        return PerRow(whole_);
    }

private:
    __aicore__ __inline__ void ReadGamma(TileIo& io, const Task& task, const Tile& tile) const {
        AscendC::Exp(gamma_, io.Borrow(task.ChannelSums(), tile), tile.Count());
        io.Return();
    }

    Floats gamma_, betas_, whole_;
};

}  // namespace mindspeed_ops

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
    switch (plan->stage) {
        case DeltaStage::kPrepare:
            MindspeedKda<KdaPrepare><<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kScan:
        case DeltaStage::kReverseScan:
            MindspeedKdaScan<<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kGradients:
            MindspeedKda<KdaGradients><<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kKeyProducts:
            // Only the delta rule has this stage.
            break;
    }
}
