// The gradients of q, k, v, g and beta, for every chunk at once. With M = scale dO U^T and N = -beta dR U^T cut down to
// a level's pairs, and summing over the levels of levels.h:
//
//   dQ = scale gamma (dO S^T) + diag(M) K + sum of E (M (K E))
//   dK = delta (U dS'^T) - beta gamma (dR S^T) + diag(M) Q + sum of E (M^T (Q E) + (N + N^T) (K E))
//
// A pair adds to the gradient of G[i] and takes the same from that of G[j]. Both sides use the rounded Q E and K E that
// the cube had, so they cancel in float outside the pair's span, and sums of dg over many tokens stay right.
#pragma once

#include "../delta_rule/gradient_stage.h"
#include "levels.h"

namespace mindspeed_ops {

class KdaGradients : public GradientStage {
public:
    __aicore__ __inline__ explicit KdaGradients(AscendC::TPipe& pipe)
        : GradientStage(pipe),
          masks_(pipe),
          diagonal_(pipe),
          carried_(AllocateFloats(pipe, kDeltaWays * kCarriedRows * kDeltaChunk)),
          sums_(AllocateSquare(pipe)),
          factors_(AllocateSquare(pipe)),
          dQ_(AllocateSquare(pipe)),
          dK_(AllocateSquare(pipe)),
          term_(AllocateSquare(pipe)),
          dSums_(AllocateSquare(pipe)) {}

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task) {
        cube.BeginBatch();
        MultiplyTokenPairs(cube, task, LoadTokenOperands(cube, task));
        cube.EndBatch();
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        WritePairGradients(task);
        const Floats spare[] = {factors_, dQ_, term_, dK_};
        for (TileWalk walk = Slabs(task); !walk.Done(); walk.Advance()) {
            ReadSums(task, walk.Current());
            WriteLevels(io_, task, sums_, spare, walk.Current());
        }
    }

    __aicore__ __inline__ static void SecondProducts(ChunkCube& cube, const Task& task) {
        for (uint32_t level = 0; level < LevelsOf(task.Rows()); ++level)
            MultiplyWithin(cube, task, LevelQueries(task, level), LevelKeys(task, level), level);
        cube.BeginBatch();
        MultiplyStates(cube, task, LoadTokenOperands(cube, task));
        cube.EndBatch();
    }

    __aicore__ __inline__ void End(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        diagonal_.Set(Carried(task, kDiagonal));
        betas_.Set(Carried(task, kBeta), -1.0f);
        for (TileWalk walk = Slabs(task); !walk.Done(); walk.Advance()) {
            const Tile slab = walk.Current();
            ReadSums(task, slab);
            WithinChunk(task, slab);
            ThroughQueries(task, slab);
            ThroughKeys(task, slab);
            ThroughStateDecay(task, slab);
            io_.Write(task.LikeG(plan.gradients.g), dSums_, slab);
        }
        betas_.Set(Carried(task, kBeta));
        ThroughValues(task, Carried(task, kDBeta), dQ_, dK_, term_);
        io_.WriteColumn(task.LikeBeta(plan.gradients.beta), Carried(task, kDBeta), task.Rows());
        if (!task.ClosesGroup()) return;
        mindspeed_ops::Order<AscendC::HardEvent::MTE3_MTE2>();
        WriteGroup(task, false, dQ_, dK_, term_);
    }

private:
    // From BetweenProducts to End, a float for each token. The second is diag(M).
    enum CarriedRow : uint32_t { kBeta, kDiagonal, kDBeta, kCarriedRows };

    __aicore__ __inline__ Floats Carried(const Task& task, CarriedRow row) const {
        return carried_[(WayOf(task) * kCarriedRows + row) * kDeltaChunk];
    }

    __aicore__ __inline__ void ReadSums(const Task& task, const Tile& slab) {
        io_.Read(sums_, task.ChannelSums(), slab);
        EndSums(sums_, slab);
    }

    __aicore__ __inline__ void WritePairGradients(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        const Floats &m = dQ_, &n = dK_, &keyPairs = factors_, &picked = term_;
        io_.Read(Carried(task, kBeta), task.BetaRow(), TokenRows(task));
        AscendC::Muls(m, io_.Borrow(task.Exact(plan.gradient.outputPairs, kDeltaChunk), square), plan.scale,
                      square.Count());
        io_.Return();
        masks_.Pick(picked, m, kKdaLevels, square);
        io_.SumRows(Carried(task, kDiagonal), picked, square);
        AscendC::Muls(n, io_.Borrow(task.Exact(plan.gradient.residualPairs, kDeltaChunk), square), -1.0f,
                      square.Count());
        io_.Return();
        io_.Read(keyPairs, task.Inverse().From(0, 2 * kDeltaChunk), square);
        io_.DotRows(Carried(task, kDBeta), n, keyPairs, picked, square);
        betas_.Set(Carried(task, kBeta));
        Scale(n, betas_.Of(square), square);
        FitRange(task, m, n, picked);
        for (uint32_t level = 0; level < LevelsOf(task.Rows()); ++level) {
            masks_.Pick(picked, m, level, square);
            io_.Write(M(task, level), picked, square);
            masks_.Pick(picked, n, level, square);
            io_.Write(N(task, level), picked, square);
        }
    }

    // Starts dQ, dK and the gradient of G.
    __aicore__ __inline__ void WithinChunk(const Task& task, const Tile& slab) {
        const DeltaPlan& plan = *task.plan;
        const int32_t count = slab.Count();
        const Floats totals[] = {dQ_, dK_, dSums_};
        for (const Floats& total : totals) AscendC::Duplicate(total, 0.0f, count);
        for (uint32_t level = 0; level < LevelsOf(slab.rows); ++level) {
            LevelFactors(factors_, sums_, level, slab);
            io_.Read(term_, LevelQueries(task, level), slab);
            const Floats dQueries = io_.Borrow(task.Exact(plan.gradient.dQWithin, plan.keyDim, level), slab);
            AscendC::MulAddDst(dQ_, dQueries, factors_, count);
            AscendC::MulAddDst(dSums_, dQueries, term_, count);
            io_.Return();
            io_.Read(term_, LevelKeys(task, level), slab);
            const Floats dKeys = io_.Borrow(task.Exact(plan.gradient.dKWithin, plan.keyDim, level), slab);
            AscendC::MulAddDst(dK_, dKeys, factors_, count);
            AscendC::Mul(term_, term_, dKeys, count);
            io_.Return();
            const Halves halves(level, slab);
            halves.Apply<Arithmetic::kAdd>(halves.Later(dSums_), halves.Later(dSums_), halves.Later(term_));
            halves.Apply<Arithmetic::kSub>(halves.Earlier(dSums_), halves.Earlier(dSums_), halves.Earlier(term_));
        }
        if (plan.type != kFloat16) return;
        for (const Floats& total : totals) Scale(total, RangeOf(task), slab);
    }

    // Ends dQ, and leaves K in factors_.
    __aicore__ __inline__ void ThroughQueries(const Task& task, const Tile& slab) {
        const DeltaPlan& plan = *task.plan;
        const Floats &gamma = factors_, &q = factors_, &k = factors_;
        AscendC::Exp(gamma, sums_, slab.Count());
        io_.ReadTimes(term_, task.Exact(plan.gradient.readByQueries, plan.keyDim), Full(gamma, slab), slab);
        AscendC::Muls(term_, term_, plan.scale, slab.Count());
        AscendC::Add(dQ_, dQ_, term_, slab.Count());
        io_.Read(q, task.Q(), slab);
        AscendC::MulAddDst(dSums_, term_, q, slab.Count());
        Elementwise<Arithmetic::kMulAdd>(Full(dK_, slab), Full(q, slab), diagonal_.Of(slab), slab);
        io_.Read(k, task.K(), slab);
        Elementwise<Arithmetic::kMulAdd>(Full(dQ_, slab), Full(k, slab), diagonal_.Of(slab), slab);
        AddToGroup(task, plan.gradient.dQSum, dQ_, slab);
    }

    // Ends dK, and turns the gradient of G into dg: g[t] is in every G from t on. What token j writes to S' decays by
    // every g after it.
    __aicore__ __inline__ void ThroughKeys(const Task& task, const Tile& slab) {
        const DeltaPlan& plan = *task.plan;
        const Floats &k = factors_, &decay = dQ_;
        AscendC::Exp(decay, sums_, slab.Count());
        io_.ReadTimes(term_, task.Exact(plan.gradient.readByKeys, plan.keyDim), Full(decay, slab), slab);
        io_.DotRows(dots_, term_, k, decay, slab);
        AscendC::Sub(Carried(task, kDBeta), Carried(task, kDBeta), dots_, kDeltaChunk);
        Scale(term_, betas_.Of(slab), slab);
        AscendC::Add(dK_, dK_, term_, slab.Count());
        AscendC::MulAddDst(dSums_, term_, k, slab.Count());
        FillPastRows(dSums_, 0.0f, slab);
        SumFromEnd(dSums_, slab);

        SlabDelta(decay, sums_, slab);
        io_.ReadTimes(term_, task.Exact(plan.gradient.writtenByKeys, plan.keyDim), Full(decay, slab), slab);
        AscendC::Add(dK_, dK_, term_, slab.Count());
        AddToGroup(task, plan.gradient.dKSum, dK_, slab);
        if (slab.rows == 1) return;
        AscendC::Mul(term_, term_, k, slab.Count());
        SumFromStart(term_, slab);
        AscendC::Add(dSums_[kSquareSide], dSums_[kSquareSide], term_, (slab.rows - 1) * kSquareSide);
    }

    // Every g of a channel gets gamma[last] S[channel] . dS'[channel].
    __aicore__ __inline__ void ThroughStateDecay(const Task& task, const Tile& slab) {
        if (task.StartsFromZero() || task.EndsUnused()) return;
        const Floats &state = dQ_, &dNext = dK_, &whole = factors_;
        for (TileWalk walk = Bands(slab.cols, task.plan->valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io_.Read(state, task.State().From(slab.col, 0), band);
            io_.Read(dNext, task.DNextState().From(slab.col, 0), band);
            io_.DotRows(dots_[band.row], state, dNext, term_, band);
        }
        AscendC::Exp(whole, sums_[(slab.rows - 1) * kSquareSide], kSquareSide);
        AscendC::Mul(dots_, dots_, whole, kSquareSide);
        Shift(dSums_, EachRow(dots_), slab);
    }

    LevelMasks masks_;
    RowFactors diagonal_;
    Floats carried_;
    // Slabs: G, a level's E, the gradients, a term of them, and the gradient of G.
    Floats sums_, factors_, dQ_, dK_, term_, dSums_;
};

}  // namespace mindspeed_ops
