// G, and P and W as for the delta rule, with the pairs from levels.h. Here delta goes with K: W = T^T (delta K).
//
// Q E and K E are rounded, and bfloat16 would lose a weak decay and the differences between keys that are nearly alike.
// So they are always made of unit vectors, which fit float16. Without the norm, the pairs then get their lengths back.
//
// The pairs of the low levels lie in the diagonal blocks of 16 tokens, so only those leave the cube. Those of the high
// levels are whole rectangles, which it puts in their places.
#pragma once

#include "../delta_rule/inverse.h"
#include "levels.h"

namespace mindspeed_ops {

class KdaPrepare : public InverseStage {
public:
    static constexpr uint32_t kWays = kLongTurnWays;

    __aicore__ __inline__ KdaPrepare(AscendC::TPipe& pipe, const DeltaPlan& plan)
        : InverseStage(pipe, plan),
          decayed_(AllocateSquare(pipe)),
          masks_(AllocateBits(pipe, (kKdaLowLevels + 1) * kBlocksFloats)),
          carried_(AllocateFloats(pipe, kWays * (kTokenScalars + 1) * kDeltaChunk)) {
        // Four rows of a block fill a word of the masks, and all blocks have the same.
        constexpr uint32_t kRowsInWord = 64 / kDiagonalCols;
        for (uint32_t word = 0; word < (kKdaLowLevels + 1) * kDeltaChunk / kRowsInWord; ++word) {
            const uint32_t level = word * kRowsInWord / kDeltaChunk, first = word * kRowsInWord % kDiagonalCols;
            uint64_t bits = 0;
            for (uint32_t i = 0; i < kRowsInWord; ++i)
                bits |= PairBits(first + i, level < kKdaLowLevels ? level : kKdaLevels) << (i * kDiagonalCols);
            masks_.ReinterpretCast<uint64_t>().SetValue(word, bits);
        }
    }

    // The heads of a group share no product.
    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kAny, kDeltaChunk, plan.valueHeads};
    }

    __aicore__ __inline__ void Begin(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const TokenScalars scalars = Scalars(task);
        const LevelTiles tiles{sums_, queryPairs_, keyPairs_, scratch_, spare_};
        Measure(task, tiles.q, tiles.k);
        for (TileWalk walk = Slabs(task); !walk.Done(); walk.Advance()) {
            const Tile slab = walk.Current();
            io_.Read(sums_, task.LikeG(plan.values.g), slab);
            AscendC::Maxs(sums_, sums_, kLeastGate, slab.Count());
            SumFromStart(sums_, slab);
            io_.WriteAnyType(task.ChannelSums(), sums_, slab);
            EndSums(sums_, slab);
            if (slab.col > 0) {
                io_.Read(tiles.q, task.Q(), slab);
                io_.Read(tiles.k, task.K(), slab);
            }
            Scale(tiles.q, rows_.Set(scalars.queryRstd).Of(slab), slab);
            if (!plan.normalise) WriteDecayedKeys(task, tiles.k, slab);
            Scale(tiles.k, rows_.Set(scalars.keyRstd).Of(slab), slab);
            if (plan.normalise) WriteDecayedKeys(task, tiles.k, slab);
            WriteLevels(io_, task, tiles, kFloat16, kKdaLowLevels, slab);
        }
    }

    __aicore__ __inline__ static uint32_t FirstBatches(const Task& task) { return LevelsOf(task.Rows()); }

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task, uint32_t level) {
        const PrepareRegions& regions = task.plan->prepare;
        const uint32_t n = task.Rows(), keyDim = task.plan->keyDim;
        cube.SetType(kFloat16);
        const bool low = level < kKdaLowLevels;
        const L1Matrix k = cube.Load(LevelKeys(task, level, kFloat16), n, keyDim);
        const L1Matrix q = cube.Load(LevelQueries(task, level, kFloat16), low ? n : LaterRows(n, level), keyDim);
        if (low) {
            cube.MultiplyDiagonal(LowPairs(task, regions.queryPairs, level), q, k.Transposed());
            cube.MultiplyDiagonal(LowPairs(task, regions.keyPairs, level), k, k.Transposed());
        }
        for (uint32_t half = 1u << level, col = 0; !low && col + half < n; col += 2 * half) {
            const uint32_t row = col + half, rows = Least(half, n - row);
            const L1Matrix earlier = k.Part(col, 0, half, keyDim).Transposed();
            cube.Multiply(HighPairs(task, regions.queryPairs).From(row, col), q.Part(col / 2, 0, rows, keyDim),
                          earlier);
            cube.Multiply(HighPairs(task, regions.keyPairs).From(row, col), k.Part(row, 0, rows, keyDim), earlier);
        }
        cube.SetType(task.plan->type);
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        const TokenScalars scalars = Scalars(task);
        tokens_.ReadColumn(scalars.beta, task.LikeBeta(plan.values.beta), task);
        GatherPairs(queryPairs_, task, plan.prepare.queryPairs, true);
        GatherPairs(keyPairs_, task, plan.prepare.keyPairs, false);
        if (!plan.normalise) RestoreLengths(task);
        io_.Write(task.ScalarRows(), scalars.beta, TokenRows(task, kTokenScalars));
        if (task.Inverse().Present()) io_.Write(task.Inverse().From(0, 2 * kDeltaChunk), keyPairs_, square);
        AscendC::Muls(queryPairs_, queryPairs_, plan.scale, square.Count());
        Scale(keyPairs_, rows_.Set(-1.0f, scalars.beta).Of(square), square);
        Invert(task);
    }

    __aicore__ __inline__ static void SecondProducts(ChunkCube& cube, const Task& task, uint32_t) {
        const Inverse inverse = LoadInverse(cube, task);
        MultiplyScores(cube, task, inverse);
        cube.Add({inverse.parts.high.Transposed(), inverse.parts.low.Transposed()},
                 cube.Load(DecayedKeys(task), task.Rows(), task.plan->keyDim));
        cube.Store(task.Writes());
    }

private:
    // The diagonal blocks of a square have this many entries.
    static constexpr uint32_t kBlocksFloats = kDeltaChunk * kDiagonalCols;

    // A region of pairs has a square for the high levels, and then the diagonal blocks of each low one.
    __aicore__ __inline__ static Matrix HighPairs(const Task& task, const Region& pairs) {
        return task.Exact(pairs, kDeltaChunk);
    }

    __aicore__ __inline__ static Matrix LowPairs(const Task& task, const Region& pairs, uint32_t level) {
        return task.Exact(pairs, kDiagonalCols, kDeltaChunk / kDiagonalCols + level);
    }

    // Begin writes these while the cube may not yet have read those of the chunk before.
    __aicore__ __inline__ static Parts<Matrix> DecayedKeys(const Task& task) {
        return task.InParts(task.plan->prepare.decayed, task.plan->keyDim, task.parity);
    }

    // From Begin to BetweenProducts, a way has its tokens' scalars, and then q . k of their unit vectors.
    __aicore__ __inline__ TokenScalars Scalars(const Task& task) const {
        return TokenScalars(carried_[WayOf(task) * (kTokenScalars + 1) * kDeltaChunk]);
    }

    __aicore__ __inline__ Floats OwnPairs(const Task& task) const {
        return Scalars(task).beta[kTokenScalars * kDeltaChunk];
    }

    // Finds each token's rstd and q . k. It ends with the first slab, which it leaves in q and k.
    __aicore__ __inline__ void Measure(const Task& task, const Floats& q, const Floats& k) {
        // This keeps a zero vector finite, and changes no other.
        constexpr float kLeastSquare = 1e-37f;
        const TokenScalars scalars = Scalars(task);
        const uint32_t keyDim = task.plan->keyDim;
        const Floats products[] = {scratch_, decayed_, spare_};
        for (uint32_t col = RoundUp(keyDim, kSquareSide), done = 0; col > 0; ++done) {
            col -= kSquareSide;
            const Tile slab{0, col, task.Rows(), Least(kSquareSide, keyDim - col), kSquareSide};
            io_.Read(q, task.Q(), slab);
            io_.Read(k, task.K(), slab);
            for (uint32_t i = 0; i < 3; ++i) {
                const Operand sum = Full(products[i], slab), a = Full(i == 0 ? k : q, slab),
                              b = Full(i == 1 ? q : k, slab);
                if (done == 0 && slab.cols < kSquareSide) AscendC::Duplicate(products[i], 0.0f, slab.Count());
                done == 0 ? Elementwise<Arithmetic::kMul>(sum, a, b, slab)
                          : Elementwise<Arithmetic::kMulAdd>(sum, a, b, slab);
            }
        }
        for (uint32_t i = 0; i < 3; ++i)
            tokens_.SumRows(scalars.keyRstd[i * kDeltaChunk], products[i],
                            {0, 0, task.Rows(), kSquareSide, kSquareSide});
        tokens_.TakeRstd(scalars, task.plan->normalise ? kNormEpsilon : kLeastSquare);
        AscendC::Mul(OwnPairs(task), OwnPairs(task), scalars.keyRstd, kDeltaChunk);
        AscendC::Mul(OwnPairs(task), OwnPairs(task), scalars.queryRstd, kDeltaChunk);
    }

    __aicore__ __inline__ void WriteDecayedKeys(const Task& task, const Floats& k, const Tile& slab) {
        SlabDelta(decayed_, sums_, slab);
        AscendC::Mul(decayed_, decayed_, k, slab.Count());
        io_.WriteInParts(DecayedKeys(task), decayed_, spare_, slab);
    }

    // Joins the levels' pairs in one square, with the tokens' own on its diagonal or with zeros.
    __aicore__ __inline__ void GatherPairs(const Floats& dst, const Task& task, const Region& pairs, bool withOwn) {
        const uint32_t n = task.Rows(), levels = LevelsOf(n), count = RoundUp(n * kDiagonalCols, kRepeatFloats);
        const Floats& blocks = scratch_;
        AscendC::Duplicate(dst, 0.0f, Square(n).Count());
        if (withOwn) {
            constexpr uint32_t step = kDiagonalCols / kBlockFloats;
            for (uint32_t col = 0; col < kDiagonalCols; col += kBlockFloats)
                AscendC::Brcb(blocks[col], OwnPairs(task), (n + 7) / 8, AscendC::BrcbRepeatParams(step, 8 * step));
            KeepOr(blocks, masks_[kKdaLowLevels * kBlocksFloats / 8], 0.0f, count);
        } else {
            AscendC::Duplicate(blocks, 0.0f, count);
        }
        if (levels > 0) {
            const uint32_t lowLevels = Least(levels, kKdaLowLevels);
            const Bytes arriving = io_.BeginBorrow();
            for (uint32_t level = 0; level < lowLevels; ++level)
                CopyDiagonalBlocks(arriving[level * kBlocksFloats * sizeof(float)], LowPairs(task, pairs, level), n);
            const Floats low = io_.EndBorrow();
            for (uint32_t level = 0; level < lowLevels; ++level) {
                AscendC::Select(blocks, masks_[level * kBlocksFloats / 8], low[level * kBlocksFloats], blocks,
                                AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
            }
            io_.Return();
        }
        for (uint32_t row = 0; row < n; row += kDiagonalCols) {
            CopyRows({dst[row * kSquareSide + row], kSquareSide, 1}, {blocks[row * kDiagonalCols], kDiagonalCols, 1},
                     Least(kDiagonalCols, n - row), kDiagonalCols);
        }
        if (levels <= kKdaLowLevels) return;
        const Bytes arriving = io_.BeginBorrow();
        for (uint32_t row = kDiagonalCols; row < n; row += kDiagonalCols) {
            HighPairs(task, pairs)
                .CopyIn(arriving[row * kSquareSide * sizeof(float)],
                        {row, 0, Least(kDiagonalCols, n - row), row, kSquareSide});
        }
        const Floats high = io_.EndBorrow();
        for (uint32_t row = kDiagonalCols; row < n; row += kDiagonalCols) {
            CopyRows({dst[row * kSquareSide], kSquareSide, 1}, {high[row * kSquareSide], kSquareSide, 1},
                     Least(kDiagonalCols, n - row), row);
        }
        io_.Return();
    }

    __aicore__ __inline__ void RestoreLengths(const Task& task) {
        const Tile square = Square(task.Rows());
        const TokenScalars lengths = Scalars(task);
        tokens_.Invert(lengths);
        ScalePairs(queryPairs_, rows_, lengths.queryRstd, lengths.keyRstd, square);
        ScalePairs(keyPairs_, rows_, lengths.keyRstd, lengths.keyRstd, square);
        AscendC::Duplicate(lengths.keyRstd, 1.0f, 2 * kDeltaChunk);
    }

    Floats decayed_;
    // The diagonal blocks of PairBits, for each low level and then for the diagonal.
    Bits masks_;
    Floats carried_;
};

}  // namespace mindspeed_ops
