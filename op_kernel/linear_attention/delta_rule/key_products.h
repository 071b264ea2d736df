// A = beta (K K^T) D below the diagonal, and 0 elsewhere, for callers that put the rule together themselves.
// g is G already, and A goes to the place of o.
#pragma once

#include "pipeline.h"
#include "token_gates.h"

namespace mindspeed_ops {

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

    __aicore__ __inline__ void Middle(const Task& task) {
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
