// The gradients of q, k, v, g and beta, for every chunk at once:
//
//   M = scale (dO U^T) D            N = -beta (dR U^T) D, below the diagonal
//   dQ = scale gamma dO S^T + M K
//   dK = delta U dS'^T - beta gamma dR S^T + M^T Q + (N + N^T) K
//
// g[t] gets each term whose decay spans token t. Summing just those, and not differences of q.dq and k.dk, keeps dg
// right when strong decay makes it tiny. The heads of a group add up their M and N, and multiply them once.
#pragma once

#include "gradient_stage.h"
#include "prepare.h"

namespace mindspeed_ops {

class ChunkGradients : public GradientStage {
public:
    __aicore__ __inline__ explicit ChunkGradients(AscendC::TPipe& pipe)
        : GradientStage(pipe),
          gates_(pipe),
          gammas_(pipe),
          deltas_(pipe),
          dSums_(pipe),
          gamma_(AllocatePerToken(pipe)),
          dg_(AllocatePerToken(pipe)),
          dSum_(AllocatePerToken(pipe)),
          dBeta_(AllocatePerToken(pipe)),
          tiles_{AllocateSquare(pipe), AllocateSquare(pipe), AllocateSquare(pipe), AllocateSquare(pipe)} {}

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task) {
        cube.BeginBatch();
        const TokenOperands tokens = LoadTokenOperands(cube, task);
        MultiplyStates(cube, task, tokens);
        MultiplyTokenPairs(cube, task, tokens);
        if (task.OpensGroup()) Prepare::MultiplyKeyPairs(cube, task);
        cube.EndBatch();
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        io_.Read(gates_.sum, task.GateRows(), TokenRows(task, 2));
        AscendC::Exp(gamma_, gates_.sum, kDeltaChunk);
        gates_.SetDelta(io_, task);
        betas_.Set(gates_.beta);
        ThroughStateDecay(task);
        ThroughQueries(task);
        ThroughKeys(task);
        ThroughValues(task, dBeta_, tiles_[0], tiles_[1], tiles_[2]);
        WithinChunk(task);
        WriteGates(task);
    }

    __aicore__ __inline__ static void SecondProducts(ChunkCube& cube, const Task& task) {
        if (task.ClosesGroup()) MultiplyWithin(cube, task, task.Q(), task.K());
    }

    __aicore__ __inline__ void End(const Task& task) {
        if (task.ClosesGroup()) WriteGroup(task, true, tiles_[0], tiles_[1], tiles_[2]);
    }

private:
    // Every g of the chunk gets gamma[last] sum(S dS').
    __aicore__ __inline__ void ThroughStateDecay(const Task& task) {
        if (task.StartsFromZero() || task.EndsUnused()) return AscendC::Duplicate(dg_, 0.0f, kDeltaChunk);
        const Floats &state = tiles_[0], &dNext = tiles_[1], &overlap = tiles_[2];
        AscendC::Duplicate(overlap, 0.0f, kSquareFloats);
        for (TileWalk walk = Bands(task.plan->keyDim, task.plan->valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io_.Read(state, task.State(), band);
            io_.Read(dNext, task.DNextState(), band);
            AscendC::MulAddDst(overlap, state, dNext, band.Count());
        }
        io_.SumRows(dots_, overlap, Square(kSquareSide));
        AscendC::WholeReduceSum(dSum_, dots_, kSquareSide, 1, 1, 1, 0);
        io_.Broadcast(dg_, dSum_, 0);
        AscendC::Exp(dots_, gates_.last, kDeltaChunk);
        AscendC::Mul(dg_, dg_, dots_, kDeltaChunk);
    }

    // Starts dQ, and the gradient of G.
    __aicore__ __inline__ void ThroughQueries(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Floats &dQ = tiles_[0], &q = tiles_[1], &scratch = tiles_[2];
        gammas_.Set(gamma_, plan.scale);
        for (TileWalk walk = Bands(task.Rows(), plan.keyDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io_.ReadTimes(dQ, task.Exact(plan.gradient.readByQueries, plan.keyDim), gammas_.Of(band), band);
            io_.Read(q, task.Q(), band);
            io_.DotRows(dSum_[band.row], dQ, q, scratch, band);
            AddToGroup(task, plan.gradient.dQSum, dQ, band);
        }
    }

    // Starts dK and dbeta. What token j writes to S' decays by every g after it.
    __aicore__ __inline__ void ThroughKeys(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Floats &dK = tiles_[0], &k = tiles_[1], &read = tiles_[2], &scratch = tiles_[3];
        gammas_.Set(gamma_, -1.0f);
        deltas_.Set(gates_.delta);
        for (TileWalk walk = Bands(task.Rows(), plan.keyDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io_.Read(k, task.K(), band);
            io_.ReadTimes(read, task.Exact(plan.gradient.readByKeys, plan.keyDim), gammas_.Of(band), band);
            io_.DotRows(dBeta_[band.row], read, k, scratch, band);
            io_.ReadTimes(dK, task.Exact(plan.gradient.writtenByKeys, plan.keyDim), deltas_.Of(band), band);
            io_.DotRows(dots_[band.row], dK, k, scratch, band);
            Elementwise<Arithmetic::kMulAdd>(Full(dK, band), Full(read, band), betas_.Of(band), band);
            AddToGroup(task, plan.gradient.dKSum, dK, band);
        }
        AscendC::MulAddDst(dSum_, dBeta_, gates_.beta, kDeltaChunk);
        const Floats& earlierWrites = tiles_[0];
        io_.SumUpTo(earlierWrites, dots_, gates_.triangle.Below(), scratch, Square(task.Rows()));
        AscendC::Add(dg_, dg_, earlierWrites, kDeltaChunk);
    }

    // M and N. A pair j < i adds to the gradient of G[i] and takes the same from that of G[j].
    __aicore__ __inline__ void WithinChunk(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        const Floats &decay = tiles_[0], &m = tiles_[1], &n = tiles_[3], &pairs = tiles_[2];
        const Floats below = gates_.triangle.Below();
        gates_.Decay(decay, square);
        io_.ReadTimes(m, task.Exact(plan.gradient.outputPairs, kDeltaChunk), Full(decay, square), square);
        AscendC::Muls(m, m, plan.scale, square.Count());
        io_.ReadTimes(pairs, task.Exact(plan.prepare.queryPairs, kDeltaChunk), Full(m, square), square);
        AscendC::Mul(pairs, pairs, below, square.Count());
        AscendC::Mul(decay, decay, below, square.Count());
        io_.ReadTimes(n, task.Exact(plan.gradient.residualPairs, kDeltaChunk), Full(decay, square), square);

        const Floats& keyPairs = decay;
        io_.ReadTimes(keyPairs, task.Exact(plan.prepare.keyPairs, kDeltaChunk), Full(n, square), square);
        io_.SumRows(dots_, keyPairs, square);
        AscendC::Sub(dBeta_, dBeta_, dots_, kDeltaChunk);
        betas_.Set(gates_.beta, -1.0f);
        Scale(n, betas_.Of(square), square);
        Elementwise<Arithmetic::kMulAdd>(Full(pairs, square), Full(keyPairs, square), betas_.Of(square), square);
        io_.SumRows(dots_, pairs, square);
        AscendC::Add(dSum_, dSum_, dots_, kDeltaChunk);
        AscendC::Duplicate(dots_, 0.0f, kDeltaChunk);
        AccumulateRows(dots_, pairs, square);
        AscendC::Sub(dSum_, dSum_, dots_, kDeltaChunk);

        const Matrix mSum = task.Exact(plan.gradient.pairGradientSums, kDeltaChunk), nSum = mSum.From(kDeltaChunk, 0);
        if (!task.OpensGroup()) {
            io_.ReadOnto(m, mSum, square);
            io_.ReadOnto(n, nSum, square);
        }
        if (task.ClosesGroup()) FitRange(task, m, n, pairs);
        io_.Write(task.ClosesGroup() ? M(task) : mSum, m, square);
        io_.Write(task.ClosesGroup() ? N(task) : nSum, n, square);
    }

    // g[t] is in every G from t on.
    __aicore__ __inline__ void WriteGates(const Task& task) {
        const Tile square = Square(task.Rows());
        const Floats& spans = tiles_[0];
        dSums_.Set(dSum_);
        Elementwise<Arithmetic::kMul>(Full(spans, square), Full(gates_.triangle.Lower(), square), dSums_.Of(square),
                                      square);
        AccumulateRows(dg_, spans, square);
        io_.WriteColumn(task.LikeG(task.plan->gradients.g), dg_, task.Rows());
        io_.WriteColumn(task.LikeBeta(task.plan->gradients.beta), dBeta_, task.Rows());
    }

    TokenGates gates_;
    RowFactors gammas_, deltas_, dSums_;
    // A float for each token. dSum_ is the gradient of G.
    Floats gamma_, dg_, dSum_, dBeta_;
    // Each step names those that it uses.
    Floats tiles_[4];
};

}  // namespace mindspeed_ops
