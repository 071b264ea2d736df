// How the cube can form decayed pairs of tokens when each channel has its own gates, however strong.
//
// Splitting exp(G[i] - G[j]) into a factor for i and one for j overflows, unless the split lies between the two. So the
// chunk is halved, and each half again, six times. A level's blocks have an earlier and a later half, and each pair
// j < i lies in opposite halves of exactly one block. With m the last token of the earlier half, the level's factor is
//
//   E[i] = exp(G[i] - G[m]) in the later half        E[j] = exp(G[m] - G[j]) in the earlier half
//
// and its pairs are entries of (Q E) (K E)^T. No factor is above 1, and none that a token's pairs use has a later gate.
// Only the later halves need Q E, so their rows may be packed together. The channels do not mix here, so the vector
// core takes them in slabs of 64.
#pragma once

#include "../delta_rule/chunk_io.h"

namespace mindspeed_ops {

// The levels that have pairs among `rows` tokens. Level l has halves of 2^l.
__aicore__ __inline__ uint32_t LevelsOf(uint32_t rows) {
    uint32_t levels = 0;
    while ((1u << levels) < rows) ++levels;
    return levels;
}

__aicore__ __inline__ TileWalk Slabs(const Task& task) {
    return TileWalk({kDeltaChunk, kSquareSide, kSquareSide, 1}, {0, task.Rows()}, {0, task.plan->keyDim});
}

// This many of a chunk's first `rows` tokens lie in a later half.
__aicore__ __inline__ uint32_t LaterRows(uint32_t rows, uint32_t level) {
    const uint32_t half = 1u << level, rest = rows % (2 * half);
    return rows / (2 * half) * half + rest - Least(rest, half);
}

__aicore__ __inline__ Tile LaterPart(const Tile& slab, uint32_t level) {
    return slab.WithRows({0, LaterRows(slab.rows, level)});
}

// Q E and K E.
__aicore__ __inline__ Matrix LevelQueries(const Task& task, uint32_t level, FloatType type) {
    const Matrix queries = task.Rounded(task.plan->factors, task.plan->keyDim, 2 * level);
    return {queries.data, queries.width, type};
}

__aicore__ __inline__ Matrix LevelKeys(const Task& task, uint32_t level, FloatType type) {
    return LevelQueries(task, level, type).From(kDeltaChunk, 0);
}

// Arithmetic on one half of each of a level's blocks, in a slab.
class Halves {
public:
    // The rows of a half, or one row for all of them. The steps count rows.
    struct Rows {
        Floats first;
        uint32_t step;
        uint32_t blockStep;
    };

    __aicore__ __inline__ Halves(uint32_t level, const Tile& slab) : half_(1u << level), lanes_(slab.cols) {}

    __aicore__ __inline__ Rows Earlier(const Floats& slab) const { return From(slab, 0, 1); }
    __aicore__ __inline__ Rows Later(const Floats& slab) const { return From(slab, half_, 1); }
    __aicore__ __inline__ Rows LastEarlier(const Floats& slab) const { return From(slab, half_ - 1, 0); }
    __aicore__ __inline__ Rows FirstLater(const Floats& slab) const { return From(slab, half_, 0); }
    // The halves with no gaps between them.
    __aicore__ __inline__ Rows Packed(const Floats& rows) const { return {rows, 1, half_}; }

    // An instruction runs down one half, or over the blocks, whichever takes fewer.
    template <Arithmetic op>
    __aicore__ __inline__ void Apply(const Rows& dst, const Rows& a, const Rows& b) const {
        const uint32_t blocks = kDeltaChunk / 2 / half_;
        const bool down = half_ >= blocks;
        const AscendC::BinaryRepeatParams strides(1, 1, 1, 8 * Step(dst, down), 8 * Step(a, down), 8 * Step(b, down));
        for (uint32_t start = 0; start < Least(half_, blocks) * kSquareSide; start += kSquareSide) {
            Repeat<op>(dst.first[start * Step(dst, !down)], a.first[start * Step(a, !down)],
                       b.first[start * Step(b, !down)], lanes_, Greatest(half_, blocks), strides);
        }
    }

private:
    __aicore__ __inline__ static uint32_t Step(const Rows& rows, bool down) {
        return down ? rows.step : rows.blockStep;
    }

    __aicore__ __inline__ Rows From(const Floats& slab, uint32_t row, uint32_t step) const {
        return {slab[row * kSquareSide], step, 2 * half_};
    }

    uint32_t half_;
    uint32_t lanes_;
};

// Each row gains all before it, or all after it. For the second, the rows past the slab's must be zero.
__aicore__ __inline__ void SumFromStart(const Floats& data, const Tile& slab) {
    for (uint32_t level = 0; level < LevelsOf(slab.rows); ++level) {
        const Halves halves(level, slab);
        halves.Apply<Arithmetic::kAdd>(halves.Later(data), halves.Later(data), halves.LastEarlier(data));
    }
}

__aicore__ __inline__ void SumFromEnd(const Floats& data, const Tile& slab) {
    for (uint32_t level = 0; level < LevelsOf(slab.rows); ++level) {
        const Halves halves(level, slab);
        halves.Apply<Arithmetic::kAdd>(halves.Earlier(data), halves.Earlier(data), halves.FirstLater(data));
    }
}

__aicore__ __inline__ void FillPastRows(const Floats& data, float value, const Tile& slab) {
    if (slab.rows < kDeltaChunk) AscendC::Duplicate(data[slab.Count()], value, kSquareFloats - slab.Count());
}

// An earlier half may end past the chunk's tokens. It has no pairs then, and this makes its factors zero.
__aicore__ __inline__ void EndSums(const Floats& sums, const Tile& slab) {
    FillPastRows(sums, -1e30f, slab);
}

__aicore__ __inline__ void LevelFactors(const Floats& dst, const Floats& sums, uint32_t level, const Tile& slab) {
    const Halves halves(level, slab);
    halves.Apply<Arithmetic::kSub>(halves.Later(dst), halves.Later(sums), halves.LastEarlier(sums));
    halves.Apply<Arithmetic::kSub>(halves.Earlier(dst), halves.LastEarlier(sums), halves.Earlier(sums));
    AscendC::Exp(dst, dst, slab.Count());
}

__aicore__ __inline__ void SlabDelta(const Floats& dst, const Floats& sums, const Tile& slab) {
    Elementwise<Arithmetic::kSub>(Full(dst, slab), EachRow(sums[(slab.rows - 1) * kSquareSide]), Full(sums, slab),
                                  slab);
    AscendC::Exp(dst, dst, slab.Count());
}

// Slabs of G, Q and K, and two that are spare.
struct LevelTiles {
    Floats sums, q, k, factors, decayed;
};

// Writes a slab of Q E and K E for every level. From level `firstPacked` on, Q E has only its later halves.
__aicore__ __inline__ void WriteLevels(TileIo& io, const Task& task, const LevelTiles& tiles, FloatType type,
                                       uint32_t firstPacked, const Tile& slab) {
    for (uint32_t level = 0; level < LevelsOf(slab.rows); ++level) {
        const Halves halves(level, slab);
        LevelFactors(tiles.factors, tiles.sums, level, slab);
        AscendC::Mul(tiles.decayed, tiles.k, tiles.factors, slab.Count());
        io.Write(LevelKeys(task, level, type), tiles.decayed, slab);
        level < firstPacked ? AscendC::Mul(tiles.decayed, tiles.q, tiles.factors, slab.Count())
                            : halves.Apply<Arithmetic::kMul>(halves.Packed(tiles.decayed), halves.Later(tiles.q),
                                                             halves.Later(tiles.factors));
        io.Write(LevelQueries(task, level, type), tiles.decayed, level < firstPacked ? slab : LaterPart(slab, level));
    }
}

// A bit for each entry of a row, which tells whether it is one of a level's pairs. Level kKdaLevels stands for the
// diagonal.
__aicore__ __inline__ uint64_t PairBits(uint32_t row, uint32_t level) {
    const uint32_t half = 1u << level;
    if (level == kKdaLevels) return uint64_t{1} << row;
    return (row & half) != 0 ? ((uint64_t{1} << half) - 1) << (row / (2 * half) * 2 * half) : 0;
}

}  // namespace mindspeed_ops
