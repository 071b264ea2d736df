// All that a chunk needs and that does not depend on the state, for every chunk at once:
//
//   P = scale ((Q K^T) D) T        W = (delta T)^T K
//
// The value heads of one key head share Q K^T and K K^T.
#pragma once

#include "inverse.h"
#include "token_gates.h"

namespace mindspeed_ops {

class Prepare : public InverseStage {
public:
    __aicore__ __inline__ explicit Prepare(AscendC::TPipe& pipe)
        : InverseStage(pipe), gates_(pipe), g_(AllocatePerToken(pipe)) {}

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task) {
        if (!task.OpensGroup()) return;
        cube.BeginBatch();
        MultiplyKeyPairs(cube, task);
        cube.EndBatch();
    }

    __aicore__ __inline__ static void MultiplyKeyPairs(ChunkCube& cube, const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const L1Matrix k = cube.Load(task.K(), task.Rows(), plan.keyDim);
        cube.Multiply(task.Exact(plan.prepare.keyPairs, kDeltaChunk), k, k.Transposed());
        const L1Matrix q = cube.Load(task.Q(), task.Rows(), plan.keyDim);
        cube.Multiply(task.Exact(plan.prepare.queryPairs, kDeltaChunk), q, k.Transposed());
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        const Triangle& triangle = gates_.triangle;
        io_.ReadColumn(g_, task.LikeG(plan.values.g), task.Rows());
        io_.ReadColumn(gates_.beta, task.LikeBeta(plan.values.beta), task.Rows());
        AscendC::Maxs(g_, g_, kLeastGate, kDeltaChunk);
        io_.SumUpTo(gates_.sum, g_, triangle.Lower(), scratch_, square);
        io_.Write(task.GateRows(), gates_.sum, TokenRows(task, 2));

        const Floats& decay = scratch_;
        gates_.Decay(decay, square);
        io_.ReadTimes(keyPairs_, task.Exact(plan.prepare.keyPairs, kDeltaChunk), Full(decay, square), square);
        io_.ReadTimes(queryPairs_, task.Exact(plan.prepare.queryPairs, kDeltaChunk), Full(decay, square), square);
        Invert(task, triangle, gates_.beta);
        gates_.SetDelta(io_, task);
        Scale(inverse_, EachRow(gates_.delta), square);
        io_.WriteInParts(task.InParts(plan.prepare.decayed, kDeltaChunk), inverse_, scratch_, square);
    }

    __aicore__ __inline__ static void SecondProducts(ChunkCube& cube, const Task& task) {
        const uint32_t n = task.Rows();
        cube.BeginBatch();
        MultiplyScores(cube, task);
        const Parts<L1Matrix> decayed = cube.Load(task.InParts(task.plan->prepare.decayed, kDeltaChunk), n, n);
        const L1Matrix k = cube.Load(task.K(), n, task.plan->keyDim);
        cube.Add(decayed.high, k);
        cube.Multiply(task.Writes(), decayed.low, k);
        cube.EndBatch();
    }

private:
    TokenGates gates_;
    Floats g_;
};

}  // namespace mindspeed_ops
