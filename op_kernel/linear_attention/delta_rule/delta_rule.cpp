// The gated delta rule in chunks of 64 tokens. For each token:
//
//   S = exp(g) S        S += k (beta (v - S^T k))^T        o = scale S^T q
//
// The forward is Prepare and Scan. The backward is Scan in reverse and ChunkGradients. Unless the forward's results
// were kept, it starts with Prepare, and runs the forward's scan again beside the reverse one. Each is one launch, and
// has its own file; task.h names the symbols.
//
// q and k are [tokens, Hk, K], v is [tokens, Hv, V], and a state is [K, V]. The cube does the products within a chunk
// and with the state. The vector cores do the decays, the masks, the triangular inverse and the float32 state.
#include "gradients.h"
#include "pipeline.h"
#include "prepare.h"
#include "scan.h"
#include "token_gates.h"

namespace mindspeed_ops {

// A = beta (K K^T) D below the diagonal, and 0 elsewhere, for callers that put the rule together themselves.
// g is G already, and A goes to the place of o.
class KeyProducts : public ChunkStage {
public:
    __aicore__ __inline__ KeyProducts(AscendC::TPipe& pipe, const DeltaPlan&)
        : io_(pipe),
          tokens_(pipe, io_),
          triangle_(pipe),
          rows_(pipe),
          gates_(AllocateFloats(pipe, TokenGates::kRows * kDeltaChunk)),
          row_(AllocatePerToken(pipe)),
          decay_(AllocateSquare(pipe)),
          products_(AllocateSquare(pipe)) {}

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task, uint32_t) {
        const L1Matrix k = cube.Load(task.K(), task.Rows(), task.plan->keyDim);
        cube.Multiply(task.Exact(task.plan->prepare.keyPairs, kDeltaChunk), k, k.Transposed());
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        tokens_.ReadColumn(gates_.sum, task.LikeG(plan.values.g), task);
        tokens_.ReadColumn(gates_.beta, task.LikeBeta(plan.values.beta), task, 1.0f);
        gates_.Decay(decay_, triangle_.Below(), rows_, row_, square);
        Scale(decay_, rows_.Set(gates_.beta).Of(square), square);
        AscendC::Duplicate(products_, 0.0f, square.Count());
        io_.ReadTimes(products_, task.Exact(plan.prepare.keyPairs, kDeltaChunk), Full(decay_, square), square);
        io_.WriteAnyType(task.OfHead(plan.values.o, plan.chunk, plan.oType), products_,
                         {0, 0, task.Rows(), plan.chunk, kSquareSide});
    }

private:
    ChunkIo io_;
    PerToken tokens_;
    Triangle triangle_;
    RowFactors rows_;
    TokenGates gates_;
    Floats row_, decay_, products_;
};

}  // namespace mindspeed_ops

template <typename Stage>
__global__ __mix__(1, 2) void MindspeedDeltaRule(mindspeed_ops::DeltaPlan plan) {
    AscendC::TPipe pipe;
    mindspeed_ops::Pipeline<Stage>(plan).Run(pipe);
}

__global__ __mix__(1, 2) void MindspeedDeltaScan(mindspeed_ops::DeltaPlan plan) {
    AscendC::TPipe pipe;
    mindspeed_ops::Scan<mindspeed_ops::TokenDecay>(plan).Run(pipe);
}

void mindspeed_catlass_delta_rule(const mindspeed_ops::DeltaPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    switch (plan->stage) {
        case DeltaStage::kKeyProducts:
            MindspeedDeltaRule<KeyProducts><<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kPrepare:
            MindspeedDeltaRule<Prepare><<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kScans:
            MindspeedDeltaScan<<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kGradients:
            MindspeedDeltaRule<ChunkGradients><<<blocks, nullptr, stream>>>(*plan);
            break;
    }
}
