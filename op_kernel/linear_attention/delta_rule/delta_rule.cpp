// The gated delta rule in chunks of 64 tokens. For each token:
//
//   S = exp(g) S        S += k (beta (v - S^T k))^T        o = scale S^T q
//
// The forward is Prepare and Scan. The backward runs those again unless their results were kept, and then Scan in
// reverse and ChunkGradients. Each is one launch, and has its own file; task.h names the symbols.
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
    __aicore__ __inline__ explicit KeyProducts(AscendC::TPipe& pipe)
        : io_(pipe), gates_(pipe), betas_(pipe), decay_(AllocateSquare(pipe)), products_(AllocateSquare(pipe)) {}

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task) {
        if (!task.OpensGroup()) return;
        cube.BeginBatch();
        const L1Matrix k = cube.Load(task.K(), task.Rows(), task.plan->keyDim);
        cube.Multiply(task.Exact(task.plan->prepare.keyPairs, kDeltaChunk), k, k.Transposed());
        cube.EndBatch();
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        io_.ReadColumn(gates_.sum, task.LikeG(plan.values.g), task.Rows());
        io_.ReadColumn(gates_.beta, task.LikeBeta(plan.values.beta), task.Rows(), 1.0f);
        gates_.Decay(decay_, square);
        betas_.Set(gates_.beta);
        Scale(decay_, betas_.Of(square), square);
        AscendC::Mul(decay_, decay_, gates_.triangle.Below(), square.Count());
        AscendC::Duplicate(products_, 0.0f, square.Count());
        io_.ReadTimes(products_, task.Exact(plan.prepare.keyPairs, kDeltaChunk), Full(decay_, square), square);
        io_.Write(task.OfHead(plan.values.o, plan.chunk, plan.oType), products_,
                  {0, 0, task.Rows(), plan.chunk, kSquareSide});
    }

private:
    ChunkIo io_;
    TokenGates gates_;
    RowFactors betas_;
    Floats decay_, products_;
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
        case DeltaStage::kScan:
        case DeltaStage::kReverseScan:
            MindspeedDeltaScan<<<blocks, nullptr, stream>>>(*plan);
            break;
        case DeltaStage::kGradients:
            MindspeedDeltaRule<ChunkGradients><<<blocks, nullptr, stream>>>(*plan);
            break;
    }
}
