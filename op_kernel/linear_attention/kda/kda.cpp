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
    static constexpr uint32_t kGateRows = 0;
    static constexpr uint32_t kTiles = 1;

    __aicore__ __inline__ ChannelDecay(AscendC::TPipe& pipe, uint32_t elements)
        : gamma_(AllocateFloats(pipe, elements)) {}

    __aicore__ __inline__ void Fold(const Floats&, const Floats&) const {}

    __aicore__ __inline__ Floats Gamma(TileIo& io, const Task& task, const Tile& tile) const {
        AscendC::Exp(gamma_, io.Borrow(task.ChannelSums(), tile), tile.Count());
        io.Return();
        return gamma_;
    }

    __aicore__ __inline__ void ScaleByWhole(const Floats& state, TileIo& io, const Task& task, const Tile& half) const {
        const Floats whole = gamma_[kMaxDeltaDim / kVectorsPerCube];
        Spread(whole, Gamma(io, task, {task.Rows() - 1, half.row, 1, half.rows, half.rows}), half);
        Scale(state, PerRow(whole), half);
    }

private:
    Floats gamma_;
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
        case DeltaStage::kScans:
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
