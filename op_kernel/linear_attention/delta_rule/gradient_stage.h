// The part of the last stage that is the same for any decay: its products with the states, dV, and the way out for dQ
// and dK. A task is all the value heads of one key head, whose dQ and dK add up in floats.
#pragma once

#include "chunk_io.h"
#include "pipeline.h"

namespace mindspeed_ops {

class GradientStage : public ChunkStage {
protected:
    __aicore__ __inline__ explicit GradientStage(AscendC::TPipe& pipe)
        : io_(pipe),
          betas_(pipe),
          dots_(AllocatePerToken(pipe)),
          dotBlocks_(pipe),
          rstdBlocks_(pipe),
          ranges_(AllocateFloats(pipe, kDeltaWays * kBlockFloats)) {
        AscendC::Duplicate(ranges_, 1.0f, kDeltaWays * kBlockFloats);
    }

    struct TokenOperands {
        L1Matrix u, dO, dR;
    };

    __aicore__ __inline__ static TokenOperands LoadTokenOperands(ChunkCube& cube, const Task& task) {
        const uint32_t n = task.Rows(), valueDim = task.plan->valueDim;
        const Parts<L1Matrix> inverse = cube.Load(task.KeptInverse(), n, n);
        const L1Matrix residuals = cube.Load(task.Residuals(), n, valueDim);
        cube.Add(inverse.high.Transposed(), residuals);
        const L1Matrix u = cube.Product(inverse.low.Transposed(), residuals);
        return {u, cube.Load(task.DO(), n, valueDim), cube.Load(task.DResiduals(), n, valueDim)};
    }

    __aicore__ __inline__ static void MultiplyTokenPairs(ChunkCube& cube, const Task& task,
                                                         const TokenOperands& tokens) {
        const GradientRegions& regions = task.plan->gradient;
        cube.Multiply(task.Exact(regions.outputPairs, kDeltaChunk), tokens.dO, tokens.u.Transposed());
        cube.Multiply(task.Exact(regions.residualPairs, kDeltaChunk), tokens.dR, tokens.u.Transposed());
    }

    __aicore__ __inline__ static void MultiplyStates(ChunkCube& cube, const Task& task, const TokenOperands& tokens) {
        const DeltaPlan& plan = *task.plan;
        const L1Matrix state = cube.Load(task.State(), plan.keyDim, plan.valueDim).Transposed();
        cube.Multiply(task.Exact(plan.gradient.readByQueries, plan.keyDim), tokens.dO, state);
        const L1Matrix dNext = cube.Load(task.DNextState(), plan.keyDim, plan.valueDim).Transposed();
        cube.Multiply(task.Exact(plan.gradient.readByKeys, plan.keyDim), tokens.dR, state);
        cube.Multiply(task.Exact(plan.gradient.writtenByKeys, plan.keyDim), tokens.u, dNext);
    }

    // M and N, as the `index`-th pair in their region.
    __aicore__ __inline__ static Matrix M(const Task& task, uint32_t index = 0) {
        return task.Rounded(task.plan->gradient.pairGradients, kDeltaChunk, 2 * index);
    }

    __aicore__ __inline__ static Matrix N(const Task& task, uint32_t index = 0) {
        return M(task, index).From(kDeltaChunk, 0);
    }

    // M K, and M^T Q + (N + N^T) K.
    __aicore__ __inline__ static void MultiplyWithin(ChunkCube& cube, const Task& task, const Matrix& queries,
                                                     const Matrix& keys, uint32_t index = 0) {
        const DeltaPlan& plan = *task.plan;
        const uint32_t rows = task.Rows();
        cube.BeginBatch();
        const L1Matrix m = cube.Load(M(task, index), rows, rows), k = cube.Load(keys, rows, plan.keyDim);
        cube.Multiply(task.Exact(plan.gradient.dQWithin, plan.keyDim, index), m, k);
        const L1Matrix n = cube.Load(N(task, index), rows, rows), q = cube.Load(queries, rows, plan.keyDim);
        cube.Add(m.Transposed(), q);
        cube.Add(n, k);
        cube.Multiply(task.Exact(plan.gradient.dKWithin, plan.keyDim, index), n.Transposed(), k);
        cube.EndBatch();
    }

    // M and N can pass float16's range when no gradient does. So they go to the cube divided by this, and its products
    // are multiplied by it.
    __aicore__ __inline__ Operand RangeOf(const Task& task) const {
        return {ranges_[WayOf(task) * kBlockFloats], 0, 0};
    }

    __aicore__ __inline__ void FitRange(const Task& task, const Floats& m, const Floats& n,
                                        const Floats& scratch) const {
        if (task.plan->type != kFloat16) return;
        constexpr float kLargest = 32768.0f, kLeastRange = 1e-30f;
        const Tile square = Square(task.Rows());
        const Floats range = RangeOf(task).data;
        // No entry is above the root of the sum of all squares.
        AscendC::Mul(scratch, m, m, square.Count());
        AscendC::MulAddDst(scratch, n, n, square.Count());
        io_.SumRows(dots_, scratch, square);
        // With a stride of 0, every repeat sums the same row.
        AscendC::WholeReduceSum(range, dots_, static_cast<int32_t>(square.rows), kBlockFloats, 1, 1, 0);
        AscendC::Sqrt(range, range, kBlockFloats);
        AscendC::Muls(range, range, 1.0f / kLargest, kBlockFloats);
        AscendC::Maxs(range, range, kLeastRange, kBlockFloats);
        Elementwise<Arithmetic::kDiv>(Full(m, square), Full(m, square), RangeOf(task), square);
        Elementwise<Arithmetic::kDiv>(Full(n, square), Full(n, square), RangeOf(task), square);
    }

    // dV = beta dR, in the place of dR, and dBeta += dR . V. betas_ must be set.
    __aicore__ __inline__ void ThroughValues(const Task& task, const Floats& dBeta, const Floats& dR, const Floats& v,
                                             const Floats& scratch) {
        for (TileWalk walk = Bands(task.Rows(), task.plan->valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io_.Read(dR, task.DResiduals(), band);
            io_.Read(v, task.V(), band);
            io_.DotRows(dots_[band.row], dR, v, scratch, band);
            Scale(dR, betas_.Of(band), band);
            io_.Write(task.DResiduals(), dR, band);
        }
        AscendC::Add(dBeta, dBeta, dots_, kDeltaChunk);
    }

    // Adds `values` to what the earlier heads of the group have left in `sum`.
    __aicore__ __inline__ void AddToGroup(const Task& task, const Region& sum, const Floats& values, const Tile& tile) {
        if (!task.OpensGroup()) io_.ReadOnto(values, task.Exact(sum, task.plan->keyDim), tile);
        io_.Write(task.Exact(sum, task.plan->keyDim), values, tile);
    }

    // Writes the group's dQ and dK: their sums, plus the cube's products if `withinToo`. Going back through the norm
    // here saves a launch, and the gradient of a unit vector need not fit 16 bits.
    __aicore__ __inline__ void WriteGroup(const Task& task, bool withinToo, const Floats& gradient, const Floats& unit,
                                          const Floats& scratch) {
        const DeltaPlan& plan = *task.plan;
        for (uint32_t side = 0; side < 2; ++side) {
            const bool keys = side == 1;
            const Matrix sum = task.Exact(keys ? plan.gradient.dKSum : plan.gradient.dQSum, plan.keyDim);
            const Matrix within = task.Exact(keys ? plan.gradient.dKWithin : plan.gradient.dQWithin, plan.keyDim);
            const Matrix rstd = task.OfKeyHead(keys ? plan.kRstd : plan.qRstd, 1, kFloat32);
            io_.ReadColumn(dots_, rstd, task.Rows());
            rstdBlocks_.Set(dots_);
            for (TileWalk walk = Bands(task.Rows(), plan.keyDim); !walk.Done(); walk.Advance()) {
                const Tile band = walk.Current();
                withinToo ? io_.ReadTimes(gradient, within, RangeOf(task), band)
                          : AscendC::Duplicate(gradient, 0.0f, band.Count());
                io_.ReadOnto(gradient, sum, band);
                if (rstd.Present()) {
                    io_.Read(unit, keys ? task.K() : task.Q(), band);
                    io_.DotRows(dots_[band.row], gradient, unit, scratch, band);
                    dotBlocks_.Set(dots_, -1.0f);
                    Elementwise<Arithmetic::kMulAdd>(Full(gradient, band), Full(unit, band), dotBlocks_.Of(band), band);
                    Scale(gradient, rstdBlocks_.Of(band), band);
                }
                io_.Write(task.LikeK(keys ? plan.gradients.k : plan.gradients.q), gradient, band);
            }
        }
    }

    ChunkIo io_;
    RowFactors betas_;
    // A float for each token, for any step's own use.
    Floats dots_;

private:
    RowFactors dotBlocks_, rstdBlocks_;
    Floats ranges_;
};

}  // namespace mindspeed_ops
