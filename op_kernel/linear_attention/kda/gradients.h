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
    __aicore__ __inline__ KdaGradients(AscendC::TPipe& pipe, const DeltaPlan&)
        : GradientStage(pipe),
          masks_(AllocateBits(pipe, (kKdaLevels + 1) * kSquareFloats)),
          diagonal_(pipe),
          carried_(AllocateFloats(pipe, kWays * kCarriedRows * kDeltaChunk)),
          sums_(tiles_[0]),
          dQ_(tiles_[1]),
          dK_(tiles_[2]),
          dSums_(tiles_[3]),
          term_(tiles_[4]),
          factors_(tiles_[5]) {
        for (uint32_t row = 0; row < (kKdaLevels + 1) * kDeltaChunk; ++row)
            masks_.ReinterpretCast<uint64_t>().SetValue(row, PairBits(row % kDeltaChunk, row / kDeltaChunk));
    }

    __aicore__ __inline__ static uint32_t FirstBatches(const Task&) { return 1; }

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task, uint32_t) {
        MultiplyTokenPairs(cube, task);
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        WritePairGradients(task);
        const LevelTiles tiles{sums_, dQ_, dSums_, term_, factors_};
        for (TileWalk walk = Slabs(task); !walk.Done(); walk.Advance()) {
            const Tile slab = walk.Current();
            ReadSums(task, slab);
            ReadFactor(tiles.q, task, Scalars(task), kQueries, slab);
            ReadFactor(tiles.k, task, Scalars(task), kKeys, slab);
            WriteLevels(io_, task, tiles, task.plan->type, 0, slab);
        }
    }

    __aicore__ __inline__ static uint32_t SecondBatches(const Task& task) { return LevelsOf(task.Rows()) + 1; }

    __aicore__ __inline__ static void SecondProducts(ChunkCube& cube, const Task& task, uint32_t level) {
        if (level == LevelsOf(task.Rows())) return MultiplyStates(cube, task);
        const FloatType type = task.plan->type;
        MultiplyWithin(cube, task, LevelQueries(task, level, type), LaterRows(task.Rows(), level),
                       LevelKeys(task, level, type), level);
    }

    __aicore__ __inline__ void End(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        diagonal_.Set(Carried(task, kDiagonal));
        for (TileWalk walk = Slabs(task); !walk.Done(); walk.Advance()) {
            const Tile slab = walk.Current();
            ReadSums(task, slab);
            WithinChunk(task, slab);
            ThroughQueries(task, slab);
            ThroughKeys(task, slab);
            if (DecaysState(task)) ThroughStateDecay(task, slab);
            io_.WriteAnyType(task.LikeG(plan.gradients.g), dSums_, slab);
        }
        ThroughValues(task, Scalars(task).beta, Carried(task, kDBeta));
        tokens_.WriteColumn(task.LikeBeta(plan.gradients.beta), Carried(task, kDBeta), task.Rows());
        if (task.HeadsLeft() == 1 && plan.normalise) WriteThroughNorm(task);
    }

private:
    // From BetweenProducts to End, a float for each token: its scalars, diag(M), and the gradient of beta so far.
    enum CarriedRow : uint32_t { kScalars, kDiagonal = kTokenScalars, kDBeta, kCarriedRows };

    __aicore__ __inline__ Floats Carried(const Task& task, CarriedRow row) const {
        return carried_[(WayOf(task) * kCarriedRows + row) * kDeltaChunk];
    }

    __aicore__ __inline__ TokenScalars Scalars(const Task& task) const { return TokenScalars(Carried(task, kScalars)); }

    __aicore__ __inline__ void Pick(const Floats& dst, const Floats& src, uint32_t level, const Tile& square) const {
        PickRows(dst, Full(src, square), masks_[level * kSquareFloats / 8], square.rows);
    }

    // The norm needs whole rows, so a slab is final only without it.
    __aicore__ __inline__ void AddToGroup(const Task& task, Side side, const Floats& values, const Tile& slab) {
        const bool final = task.HeadsLeft() == 1 && !task.plan->normalise;
        if (!task.OpensGroup()) io_.ReadOnto(values, GroupSum(task, side), slab);
        io_.WriteAnyType(final ? Gradient(task, side) : GroupSum(task, side), values, slab);
    }

    __aicore__ __inline__ void WriteThroughNorm(const Task& task) {
        mindspeed_ops::Order<AscendC::HardEvent::MTE3_MTE2>();
        const Floats& given = dQ_;
        for (uint32_t index = kQueries; index <= kKeys; ++index) {
            const Side side = static_cast<Side>(index);
            for (TileWalk walk = Bands(task.Rows(), task.plan->keyDim); !walk.Done(); walk.Advance()) {
                const Tile band = walk.Current();
                io_.Read(given, Given(task, side), band);
                const Floats sum = io_.Borrow(GroupSum(task, side), band);
                ThroughNorm(sum, given, Scalars(task), side, term_, band);
                io_.Write(Gradient(task, side), sum, band);
                io_.Return();
            }
        }
    }

    __aicore__ __inline__ void ReadSums(const Task& task, const Tile& slab) {
        io_.Read(sums_, task.ChannelSums(), slab);
        EndSums(sums_, slab);
    }

    __aicore__ __inline__ void WritePairGradients(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        const TokenScalars scalars = Scalars(task);
        const Floats &m = dQ_, &n = dK_, &keyPairs = dSums_, &picked = term_, &packed = sums_;
        io_.Read(scalars.beta, task.ScalarRows(), TokenRows(task, kTokenScalars));
        io_.ReadTimes(m, task.Exact(plan.gradient.outputPairs, kDeltaChunk),
                      rows_.Set(plan.scale, scalars.queryRstd).Of(square), square);
        Scale(m, EachRow(scalars.keyRstd), square);
        Pick(picked, m, kKdaLevels, square);
        tokens_.SumRows(Carried(task, kDiagonal), picked, square);

        // The kept pairs have the unit keys already.
        io_.Read(keyPairs, task.Inverse().From(0, 2 * kDeltaChunk), square);
        const Floats residualPairs = io_.Borrow(task.Exact(plan.gradient.residualPairs, kDeltaChunk), square);
        tokens_.DotRows(dots_, residualPairs, keyPairs, picked, square);
        Elementwise<Arithmetic::kMul>(Full(n, square), Full(residualPairs, square), EachRow(scalars.keyRstd), square);
        io_.Return();
        AscendC::Muls(Carried(task, kDBeta), dots_, -1.0f, kDeltaChunk);
        Scale(n, rows_.Set(-1.0f, scalars.beta, &scalars.keyRstd).Of(square), square);
        FitRange(task, scalars, m, n, picked);
        for (uint32_t level = 0; level < LevelsOf(task.Rows()); ++level) {
            const Halves halves(level, Square(kSquareSide));
            Pick(picked, n, level, square);
            io_.Write(N(task, level), picked, square);
            Pick(picked, m, level, square);
            // The greater of a value and itself is a copy.
            halves.Apply<Arithmetic::kMax>(halves.Packed(packed), halves.Later(picked), halves.Later(picked));
            io_.Write(M(task, level), packed, LaterPart(square, level));
        }
    }

    // Starts dQ, dK and the gradient of G.
    __aicore__ __inline__ void WithinChunk(const Task& task, const Tile& slab) {
        const DeltaPlan& plan = *task.plan;
        const int32_t count = slab.Count();
        const Floats totals[] = {dQ_, dK_, dSums_};
        for (const Floats& total : totals) AscendC::Duplicate(total, 0.0f, count);
        for (uint32_t level = 0; level < LevelsOf(slab.rows); ++level) {
            const Halves halves(level, slab);
            const Tile later = LaterPart(slab, level);
            LevelFactors(factors_, sums_, level, slab);
            io_.Read(term_, LevelQueries(task, level, plan.type), later);
            const Halves::Rows dQueries =
                halves.Packed(io_.Borrow(task.Exact(plan.gradient.dQWithin, plan.keyDim, level), later));
            halves.Apply<Arithmetic::kMulAdd>(halves.Later(dQ_), dQueries, halves.Later(factors_));
            halves.Apply<Arithmetic::kMulAdd>(halves.Later(dSums_), dQueries, halves.Packed(term_));
            io_.Return();
            io_.Read(term_, LevelKeys(task, level, plan.type), slab);
            const Floats dKeys = io_.Borrow(task.Exact(plan.gradient.dKWithin, plan.keyDim, level), slab);
            AscendC::MulAddDst(dK_, dKeys, factors_, count);
            AscendC::Mul(term_, term_, dKeys, count);
            io_.Return();
            halves.Apply<Arithmetic::kAdd>(halves.Later(dSums_), halves.Later(dSums_), halves.Later(term_));
            halves.Apply<Arithmetic::kSub>(halves.Earlier(dSums_), halves.Earlier(dSums_), halves.Earlier(term_));
        }
        if (plan.type != kFloat16) return;
        Scale(dQ_, WithinFactors(task, Scalars(task), kQueries, slab), slab);
        Scale(dK_, WithinFactors(task, Scalars(task), kKeys, slab), slab);
        Scale(dSums_, RangeOf(task), slab);
    }

    // Ends dQ, and leaves K in factors_.
    __aicore__ __inline__ void ThroughQueries(const Task& task, const Tile& slab) {
        const DeltaPlan& plan = *task.plan;
        const Floats &gamma = factors_, &q = factors_, &k = factors_;
        AscendC::Exp(gamma, sums_, slab.Count());
        io_.ReadTimes(term_, task.Exact(plan.gradient.readByQueries, plan.keyDim), Full(gamma, slab), slab);
        Scale(term_, rows_.Set(plan.scale, Scalars(task).queryRstd).Of(slab), slab);
        AscendC::Add(dQ_, dQ_, term_, slab.Count());
        io_.Read(q, task.Q(), slab);
        AscendC::MulAddDst(dSums_, term_, q, slab.Count());
        Elementwise<Arithmetic::kMulAdd>(Full(dK_, slab), Full(q, slab), diagonal_.Of(slab), slab);
        io_.Read(k, task.K(), slab);
        Elementwise<Arithmetic::kMulAdd>(Full(dQ_, slab), Full(k, slab), diagonal_.Of(slab), slab);
        AddToGroup(task, kQueries, dQ_, slab);
    }

    // Ends dK, and turns the gradient of G into dg: g[t] is in every G from t on. What token j writes to S' decays by
    // every g after it.
    __aicore__ __inline__ void ThroughKeys(const Task& task, const Tile& slab) {
        const DeltaPlan& plan = *task.plan;
        const TokenScalars scalars = Scalars(task);
        const Floats &k = factors_, &decay = dQ_;
        AscendC::Exp(decay, sums_, slab.Count());
        io_.ReadTimes(term_, task.Exact(plan.gradient.readByKeys, plan.keyDim), Full(decay, slab), slab);
        tokens_.DotRows(dots_, term_, k, decay, slab);
        AscendC::Mul(dots_, dots_, scalars.keyRstd, kDeltaChunk);
        AscendC::Sub(Carried(task, kDBeta), Carried(task, kDBeta), dots_, kDeltaChunk);
        Scale(term_, rows_.Set(-1.0f, scalars.beta, &scalars.keyRstd).Of(slab), slab);
        AscendC::Add(dK_, dK_, term_, slab.Count());
        AscendC::MulAddDst(dSums_, term_, k, slab.Count());
        FillPastRows(dSums_, 0.0f, slab);
        SumFromEnd(dSums_, slab);

        SlabDelta(decay, sums_, slab);
        io_.ReadTimes(term_, task.Exact(plan.gradient.writtenByKeys, plan.keyDim), Full(decay, slab), slab);
        if (plan.normalise) Scale(term_, rows_.Set(scalars.keyRstd).Of(slab), slab);
        AscendC::Add(dK_, dK_, term_, slab.Count());
        AddToGroup(task, kKeys, dK_, slab);
        if (slab.rows == 1) return;
        AscendC::Mul(decay, term_, k, slab.Count());
        SumFromStart(decay, slab);
        AscendC::Add(dSums_[kSquareSide], dSums_[kSquareSide], decay, (slab.rows - 1) * kSquareSide);
    }

    // Every g of a channel gets gamma[last] S[channel] . dS'[channel].
    __aicore__ __inline__ void ThroughStateDecay(const Task& task, const Tile& slab) {
        const Floats& whole = factors_;
        tokens_.ReadDiagonal(dots_, StateOverlaps(task, slab.col), slab.cols);
        AscendC::Exp(whole, sums_[(slab.rows - 1) * kSquareSide], kSquareSide);
        AscendC::Mul(dots_, dots_, whole, kSquareSide);
        Shift(dSums_, EachRow(dots_), slab);
    }

    // A square of PairBits for each level.
    Bits masks_;
    RowFactors diagonal_;
    Floats carried_;
    // Slabs: G, the gradients of Q, K and G, a term of those, and a level's E.
    Floats sums_, dQ_, dK_, dSums_, term_, factors_;
};

}  // namespace mindspeed_ops
