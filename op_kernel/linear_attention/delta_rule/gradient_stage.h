// The part of the last stage that is the same for any decay: its products with the states, dV, and the way out for dQ
// and dK. A task is all the value heads of one key head, whose dQ and dK add up in floats.
//
// Each term of dQ and dK has its token's rstd as a factor. So they are the gradients of q and k as given, but for the
// part along q or k, which the norm takes out at the end.
#pragma once

#include "chunk_io.h"
#include "pipeline.h"

namespace mindspeed_ops {

class GradientStage : public ChunkStage {
public:
    static constexpr uint32_t kWays = kLongTurnWays;

protected:
    enum Side : uint32_t { kQueries, kKeys };

    // The tiles come first, so that four of them fill the second 64 KiB and the others lie in the third.
    __aicore__ __inline__ explicit GradientStage(AscendC::TPipe& pipe)
        : io_(pipe),
          tiles_{AllocateSquare(pipe), AllocateSquare(pipe), AllocateSquare(pipe),
                 AllocateSquare(pipe), AllocateSquare(pipe), AllocateSquare(pipe)},
          tokens_(pipe, io_),
          rows_(pipe),
          dots_(AllocatePerToken(pipe)),
          ranges_(AllocateFloats(pipe, kWays * kBlockFloats)) {
        AscendC::Duplicate(ranges_, 1.0f, kWays * kBlockFloats);
    }

    // This and the next write the `index`-th matrix of each of their regions.
    __aicore__ __inline__ static void MultiplyTokenPairs(ChunkCube& cube, const Task& task, uint32_t index = 0) {
        const GradientRegions& regions = task.plan->gradient;
        const uint32_t n = task.Rows(), valueDim = task.plan->valueDim;
        const Parts<L1Matrix> inverse = cube.Load(task.KeptInverse(), n, n);
        const L1Matrix residuals = cube.Load(task.Residuals(), n, valueDim);
        cube.Add(inverse.high, residuals);
        const L1Matrix u = cube.Product(inverse.low, residuals, task.Rounded(regions.written, valueDim, index));
        cube.Multiply(task.Exact(regions.outputPairs, kDeltaChunk, index), cube.Load(task.DO(), n, valueDim),
                      u.Transposed());
        cube.Multiply(task.Exact(regions.residualPairs, kDeltaChunk, index), cube.Load(task.DResiduals(), n, valueDim),
                      u.Transposed());
    }

    __aicore__ __inline__ static void MultiplyStates(ChunkCube& cube, const Task& task, uint32_t index = 0) {
        const GradientRegions& regions = task.plan->gradient;
        const uint32_t n = task.Rows(), keyDim = task.plan->keyDim, valueDim = task.plan->valueDim;
        const L1Matrix state = cube.Load(task.State(), keyDim, valueDim);
        cube.Multiply(task.Exact(regions.readByQueries, keyDim, index), cube.Load(task.DO(), n, valueDim),
                      state.Transposed());
        cube.Multiply(task.Exact(regions.readByKeys, keyDim, index), cube.Load(task.DResiduals(), n, valueDim),
                      state.Transposed());
        const L1Matrix dNext = cube.Load(task.DNextState(), keyDim, valueDim);
        cube.Multiply(task.Exact(regions.writtenByKeys, keyDim, index),
                      cube.Load(task.Rounded(regions.written, valueDim, index), n, valueDim), dNext.Transposed());
        for (uint32_t channel = 0; channel < keyDim && DecaysState(task); channel += kDeltaChunk) {
            const uint32_t rows = Least(kDeltaChunk, keyDim - channel);
            cube.MultiplyDiagonal(StateOverlaps(task, channel, index), state.Part(channel, 0, rows, valueDim),
                                  dNext.Part(channel, 0, rows, valueDim).Transposed());
        }
    }

    // This tells whether the decay of S into S' has a gradient.
    __aicore__ __inline__ static bool DecaysState(const Task& task) {
        return !task.StartsFromZero() && !task.EndsUnused();
    }

    // Its diagonal is S[c] . dS'[c], for the channels from this one on.
    __aicore__ __inline__ static Matrix StateOverlaps(const Task& task, int64_t channel, uint32_t index = 0) {
        return task.Exact(task.plan->gradient.stateOverlaps, kDiagonalCols)
            .From(index * task.plan->keyDim + channel, 0);
    }

    // M and N, as the `index`-th pair in their region.
    __aicore__ __inline__ static Matrix M(const Task& task, uint32_t index = 0) {
        return task.Rounded(task.plan->gradient.pairGradients, kDeltaChunk, 2 * index);
    }

    __aicore__ __inline__ static Matrix N(const Task& task, uint32_t index = 0) {
        return M(task, index).From(kDeltaChunk, 0);
    }

    // M K, and M^T Q + (N + N^T) K. M and Q have `queryRows` rows.
    __aicore__ __inline__ static void MultiplyWithin(ChunkCube& cube, const Task& task, const Matrix& queries,
                                                     uint32_t queryRows, const Matrix& keys, uint32_t index = 0) {
        const DeltaPlan& plan = *task.plan;
        const uint32_t rows = task.Rows();
        const L1Matrix m = cube.Load(M(task, index), queryRows, rows), k = cube.Load(keys, rows, plan.keyDim);
        cube.Multiply(task.Exact(plan.gradient.dQWithin, plan.keyDim, index), m, k);
        const L1Matrix n = cube.Load(N(task, index), rows, rows), q = cube.Load(queries, queryRows, plan.keyDim);
        cube.Add(m.Transposed(), q);
        cube.Add(n, k);
        cube.Multiply(task.Exact(plan.gradient.dKWithin, plan.keyDim, index), n.Transposed(), k);
    }

    // With both tokens' rstd in them, M and N could span more than float16 does. So there they meet unit vectors, which
    // that type holds well enough.
    __aicore__ __inline__ static bool RoundsUnitVectors(const Task& task) {
        return task.plan->normalise && task.plan->type == kFloat16;
    }

    // M and N can also pass float16's range when no gradient does. So they go to the cube divided by this.
    __aicore__ __inline__ Operand RangeOf(const Task& task) const {
        return {ranges_[WayOf(task) * kBlockFloats], 0, 0};
    }

    // The cube's products with M and N are multiplied by this.
    __aicore__ __inline__ Operand WithinFactors(const Task& task, const TokenScalars& scalars, Side side,
                                                const Tile& band) const {
        if (!RoundsUnitVectors(task)) return RangeOf(task);
        const Tile row{0, 0, 1, kDeltaChunk, kDeltaChunk};
        Elementwise<Arithmetic::kMul>(Full(dots_, row), Full(RstdOf(scalars, side), row), RangeOf(task), row);
        return rows_.Set(dots_).Of(band);
    }

    __aicore__ __inline__ void FitRange(const Task& task, const TokenScalars& scalars, const Floats& m, const Floats& n,
                                        const Floats& scratch) const {
        if (task.plan->type != kFloat16) return;
        constexpr float kLargest = 32768.0f, kLeastRange = 1e-30f;
        const Tile square = Square(task.Rows());
        if (RoundsUnitVectors(task)) {
            const TokenScalars lengths(scratch);
            CopyFloats(lengths.keyRstd, scalars.keyRstd, 2 * kDeltaChunk);
            tokens_.Invert(lengths);
            ScalePairs(m, rows_, lengths.queryRstd, lengths.keyRstd, square);
            ScalePairs(n, rows_, lengths.keyRstd, lengths.keyRstd, square);
        }
        const Floats range = RangeOf(task).data;
        // No entry is above the root of the sum of all squares.
        AscendC::Mul(scratch, m, m, square.Count());
        AscendC::MulAddDst(scratch, n, n, square.Count());
        tokens_.SumRows(dots_, scratch, square);
        // With a stride of 0, every repeat sums the same row.
        AscendC::WholeReduceSum(range, dots_, static_cast<int32_t>(square.rows), kBlockFloats, 1, 1, 0);
        AscendC::Sqrt(range, range, kBlockFloats);
        AscendC::Muls(range, range, 1.0f / kLargest, kBlockFloats);
        AscendC::Maxs(range, range, kLeastRange, kBlockFloats);
        Elementwise<Arithmetic::kDiv>(Full(m, square), Full(m, square), RangeOf(task), square);
        Elementwise<Arithmetic::kDiv>(Full(n, square), Full(n, square), RangeOf(task), square);
    }

    // dV = beta dR, in the place of dR, and dBeta += dR . V.
    __aicore__ __inline__ void ThroughValues(const Task& task, const Floats& beta, const Floats& dBeta) {
        const Floats &dR = tiles_[0], &v = tiles_[1], &scratch = tiles_[4];
        rows_.Set(beta);
        for (TileWalk walk = Bands(task.Rows(), task.plan->valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io_.Read(dR, task.DResiduals(), band);
            io_.Read(v, task.V(), band);
            tokens_.DotRows(dots_[band.row], dR, v, scratch, band);
            Elementwise<Arithmetic::kMul>(Full(scratch, band), Full(dR, band), rows_.Of(band), band);
            io_.Write(task.DResiduals(), scratch, band);
        }
        AscendC::Add(dBeta, dBeta, dots_, kDeltaChunk);
    }

    __aicore__ __inline__ static Matrix Given(const Task& task, Side side) {
        return side == kKeys ? task.K() : task.Q();
    }

    __aicore__ __inline__ static Floats RstdOf(const TokenScalars& scalars, Side side) {
        return side == kKeys ? scalars.keyRstd : scalars.queryRstd;
    }

    // Reads q or k as the products with M and N take it.
    __aicore__ __inline__ void ReadFactor(const Floats& dst, const Task& task, const TokenScalars& scalars, Side side,
                                          const Tile& tile) {
        io_.Read(dst, Given(task, side), tile);
        if (RoundsUnitVectors(task)) Scale(dst, rows_.Set(RstdOf(scalars, side)).Of(tile), tile);
    }

    __aicore__ __inline__ static Matrix Gradient(const Task& task, Side side) {
        return task.LikeK(side == kKeys ? task.plan->gradients.k : task.plan->gradients.q);
    }

    // This is what the earlier heads of the group have added up.
    __aicore__ __inline__ static Matrix GroupSum(const Task& task, Side side) {
        const DeltaPlan& plan = *task.plan;
        return task.Exact(side == kKeys ? plan.gradient.dKSum : plan.gradient.dQSum, plan.keyDim);
    }

    // Takes from a band of a gradient its part along `given`.
    __aicore__ __inline__ void ThroughNorm(const Floats& gradient, const Floats& given, const TokenScalars& scalars,
                                           Side side, const Floats& scratch, const Tile& band) {
        const Floats rstd = RstdOf(scalars, side);
        tokens_.DotRows(dots_[band.row], gradient, given, scratch, band);
        AscendC::Mul(dots_, dots_, rstd, kDeltaChunk);
        Elementwise<Arithmetic::kMulAdd>(Full(gradient, band), Full(given, band),
                                         rows_.Set(-1.0f, dots_, &rstd).Of(band), band);
    }

    ChunkIo io_;
    // Each step names those that it uses. Neighbours lie in opposite halves of the bank groups.
    Floats tiles_[6];
    PerToken tokens_;
    RowFactors rows_;
    // A float for each token, for any step's own use.
    Floats dots_;

private:
    Floats ranges_;
};

}  // namespace mindspeed_ops
