// G, and P and W as for the delta rule, with the pairs from levels.h. Here delta goes with K: W = T^T (delta K).
#pragma once

#include "../delta_rule/inverse.h"
#include "levels.h"

namespace mindspeed_ops {

class KdaPrepare : public InverseStage {
public:
    __aicore__ __inline__ explicit KdaPrepare(AscendC::TPipe& pipe)
        : InverseStage(pipe),
          sums_(AllocateSquare(pipe)),
          triangle_(pipe),
          masks_(pipe),
          beta_(AllocatePerToken(pipe)) {}

    // The heads of a group share no product.
    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kAny, kDeltaChunk, plan.valueHeads};
    }

    __aicore__ __inline__ void Begin(const Task& task) {
        const Floats spare[] = {keyPairs_, queryPairs_, inverse_, scratch_};
        for (TileWalk walk = Slabs(task); !walk.Done(); walk.Advance()) {
            const Tile slab = walk.Current();
            io_.Read(sums_, task.LikeG(task.plan->values.g), slab);
            AscendC::Maxs(sums_, sums_, kLeastGate, slab.Count());
            SumFromStart(sums_, slab);
            io_.Write(task.ChannelSums(), sums_, slab);
            EndSums(sums_, slab);
            WriteLevels(io_, task, sums_, spare, slab);
        }
    }

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const uint32_t n = task.Rows(), levels = LevelsOf(n);
        for (uint32_t i = 0; i <= levels; ++i) {
            const bool diagonal = i == levels;
            cube.BeginBatch();
            const L1Matrix k = cube.Load(diagonal ? task.K() : LevelKeys(task, i), n, plan.keyDim);
            const L1Matrix q = cube.Load(diagonal ? task.Q() : LevelQueries(task, i), n, plan.keyDim);
            cube.Multiply(task.Exact(plan.prepare.queryPairs, kDeltaChunk, diagonal ? kKdaLevels : i), q,
                          k.Transposed());
            if (!diagonal) cube.Multiply(task.Exact(plan.prepare.keyPairs, kDeltaChunk, i), k, k.Transposed());
            cube.EndBatch();
        }
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        io_.ReadColumn(beta_, task.LikeBeta(plan.values.beta), task.Rows());
        io_.Write(task.BetaRow(), beta_, TokenRows(task));
        AscendC::Duplicate(keyPairs_, 0.0f, square.Count());
        AscendC::Duplicate(queryPairs_, 0.0f, square.Count());
        MergeLevel(queryPairs_, task, plan.prepare.queryPairs, kKdaLevels);
        for (uint32_t level = 0; level < LevelsOf(task.Rows()); ++level) {
            MergeLevel(queryPairs_, task, plan.prepare.queryPairs, level);
            MergeLevel(keyPairs_, task, plan.prepare.keyPairs, level);
        }
        if (task.Inverse().Present()) io_.Write(task.Inverse().From(0, 2 * kDeltaChunk), keyPairs_, square);
        Invert(task, triangle_, beta_);

        const Floats &decayed = keyPairs_, &k = queryPairs_;
        for (TileWalk walk = Slabs(task); !walk.Done(); walk.Advance()) {
            const Tile slab = walk.Current();
            SlabDelta(decayed, io_.Borrow(task.ChannelSums(), slab), slab);
            io_.Return();
            io_.Read(k, task.K(), slab);
            AscendC::Mul(decayed, decayed, k, slab.Count());
            io_.WriteInParts(task.InParts(plan.prepare.decayed, plan.keyDim), decayed, scratch_, slab);
        }
    }

    __aicore__ __inline__ static void SecondProducts(ChunkCube& cube, const Task& task) {
        const DeltaPlan& plan = *task.plan;
        cube.BeginBatch();
        const Parts<L1Matrix> inverse = MultiplyScores(cube, task);
        const Parts<L1Matrix> decayed =
            cube.Load(task.InParts(plan.prepare.decayed, plan.keyDim), task.Rows(), plan.keyDim);
        cube.Add(inverse.high, decayed.high);
        cube.Add(inverse.high, decayed.low);
        cube.Multiply(task.Writes(), inverse.low, decayed.high);
        cube.EndBatch();
    }

private:
    __aicore__ __inline__ void MergeLevel(const Floats& pairs, const Task& task, const Region& products,
                                          uint32_t level) {
        const Tile square = Square(task.Rows());
        masks_.Merge(pairs, io_.Borrow(task.Exact(products, kDeltaChunk, level), square), level, square);
        io_.Return();
    }

    Floats sums_;
    Triangle triangle_;
    LevelMasks masks_;
    Floats beta_;
};

}  // namespace mindspeed_ops
