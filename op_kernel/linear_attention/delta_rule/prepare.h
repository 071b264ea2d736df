// All that a chunk needs and that does not depend on the state, for every chunk at once:
//
//   P = scale ((Q K^T) D) T        W = (delta T)^T K
//
// The value heads of one key head share Q K^T and K K^T. The norm takes its lengths from the diagonals of K K^T and Q
// Q^T.
#pragma once

#include "inverse.h"
#include "token_gates.h"

namespace mindspeed_ops {

class Prepare : public InverseStage {
public:
    __aicore__ __inline__ Prepare(AscendC::TPipe& pipe, const DeltaPlan& plan)
        : InverseStage(pipe, plan),
          gates_(AllocateFloats(pipe, TokenGates::kRows * kDeltaChunk)),
          row_(AllocatePerToken(pipe)),
          diagonal_(AllocatePerToken(pipe).ReinterpretCast<uint32_t>()) {
        for (uint32_t row = 0; row < kDeltaChunk; ++row)
            diagonal_.SetValue(row, row * (kSquareSide + 1) * sizeof(float));
        AscendC::Duplicate(gates_.keyRstd, 1.0f, 2 * kDeltaChunk);
    }

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task, uint32_t) {
        const L1Matrix q = MultiplyKeyPairs(cube, task);
        if (task.plan->normalise) cube.MultiplyDiagonal(QueryLengths(task), q, q.Transposed());
    }

    // Returns Q.
    __aicore__ __inline__ static L1Matrix MultiplyKeyPairs(ChunkCube& cube, const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const L1Matrix k = cube.Load(task.K(), task.Rows(), plan.keyDim);
        cube.Multiply(task.Exact(plan.prepare.keyPairs, kDeltaChunk), k, k.Transposed());
        const L1Matrix q = cube.Load(task.Q(), task.Rows(), plan.keyDim);
        cube.Multiply(task.Exact(plan.prepare.queryPairs, kDeltaChunk), q, k.Transposed());
        return q;
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        const Floats &g = row_, &delta = row_, &decay = scratch_;
        tokens_.ReadColumn(g, task.LikeG(plan.values.g), task);
        tokens_.ReadColumn(gates_.beta, task.LikeBeta(plan.values.beta), task);
        AscendC::Maxs(g, g, kLeastGate, kDeltaChunk);
        tokens_.SumUpTo(gates_.sum, g, triangle_.Lower(), scratch_, square);
        gates_.Decay(decay, triangle_.Lower(), rows_, row_, square);

        if (plan.normalise) tokens_.ReadDiagonal(gates_.queryRstd, QueryLengths(task), square.rows);
        const Floats keyPairs = io_.Borrow(task.Exact(plan.prepare.keyPairs, kDeltaChunk), square);
        if (plan.normalise) {
            AscendC::Gather(gates_.keyRstd, keyPairs, diagonal_, 0, square.rows);
            tokens_.TakeRstd(gates_, kNormEpsilon);
            Scale(decay, EachRow(gates_.keyRstd), square);
        }
        AscendC::Mul(keyPairs_, keyPairs, decay, square.Count());
        io_.Return();
        io_.ReadTimes(queryPairs_, task.Exact(plan.prepare.queryPairs, kDeltaChunk), Full(decay, square), square);
        io_.Write(task.GateRows(), gates_.sum, TokenRows(task, TokenGates::kRows));

        Scale(queryPairs_, rows_.Set(plan.scale, gates_.queryRstd).Of(square), square);
        Scale(keyPairs_, rows_.Set(-1.0f, gates_.beta, &gates_.keyRstd).Of(square), square);
        Invert(task);
        gates_.Delta(delta, tokens_, task);
        Scale(keyPairs_, rows_.Set(1.0f, delta, &gates_.keyRstd).Of(square), square);
        io_.WriteInParts(task.InParts(plan.prepare.decayed, kDeltaChunk), keyPairs_, scratch_, square);
    }

    __aicore__ __inline__ static void SecondProducts(ChunkCube& cube, const Task& task, uint32_t) {
        const uint32_t n = task.Rows();
        const Inverse inverse = LoadInverse(cube, task);
        MultiplyScores(cube, task, inverse);
        const Parts<L1Matrix> decayed = cube.Load(task.InParts(task.plan->prepare.decayed, kDeltaChunk), n, n);
        JoinBlocks(cube, decayed, inverse);
        const L1Matrix k = cube.Load(task.K(), n, task.plan->keyDim);
        cube.Add(decayed.high.Transposed(), k);
        cube.Multiply(task.Writes(), decayed.low.Transposed(), k);
    }

private:
    __aicore__ __inline__ static Matrix QueryLengths(const Task& task) {
        return task.Exact(task.plan->prepare.lengths, kDiagonalCols);
    }

    TokenGates gates_;
    Floats row_;
    // These are the bytes at which a square has its diagonal.
    AscendC::LocalTensor<uint32_t> diagonal_;
};

}  // namespace mindspeed_ops
