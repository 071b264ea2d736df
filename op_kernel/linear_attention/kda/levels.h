// How the cube can form decayed pairs of tokens when each channel has its own gates, however strong.
//
// Splitting exp(G[i] - G[j]) into a factor for i and one for j overflows, unless the split lies between the two. So the
// chunk is halved, and each half again, six times. A level's blocks have an earlier and a later half, and each pair
// j < i lies in opposite halves of exactly one block. With m the last token of the earlier half, the level's factor is
//
//   E[i] = exp(G[i] - G[m]) in the later half        E[j] = exp(G[m] - G[j]) in the earlier half
//
// and its pairs are entries of (Q E) (K E)^T. No factor is above 1, and none that a token's pairs use has a later gate.
// The channels do not mix here, so the vector core takes them in slabs of 64.
#pragma once

#include "../../common/vector/select.h"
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

// Q E and K E.
__aicore__ __inline__ Matrix LevelQueries(const Task& task, uint32_t level) {
    return task.Rounded(task.plan->levelFactors, task.plan->keyDim, 2 * level);
}

__aicore__ __inline__ Matrix LevelKeys(const Task& task, uint32_t level) {
    return LevelQueries(task, level).From(kDeltaChunk, 0);
}

// Arithmetic on one half of each of a level's blocks, in a slab.
class Halves {
public:
    // The rows of a half, or one row for all of them.
    struct Rows {
        Floats first;
        uint32_t step;
    };

    __aicore__ __inline__ Halves(uint32_t level, const Tile& slab) : half_(1u << level), lanes_(slab.cols) {}

    __aicore__ __inline__ Rows Earlier(const Floats& slab) const { return {slab, 1}; }
    __aicore__ __inline__ Rows Later(const Floats& slab) const { return {slab[half_ * kSquareSide], 1}; }
    __aicore__ __inline__ Rows LastEarlier(const Floats& slab) const { return {slab[(half_ - 1) * kSquareSide], 0}; }
    __aicore__ __inline__ Rows FirstLater(const Floats& slab) const { return {slab[half_ * kSquareSide], 0}; }

    // An instruction runs down one half, or over the blocks, whichever takes fewer.
    template <Arithmetic op>
    __aicore__ __inline__ void Apply(const Rows& dst, const Rows& a, const Rows& b) const {
        const uint32_t blocks = kDeltaChunk / 2 / half_;
        const bool down = half_ >= blocks;
        const uint32_t aRepeat = down ? a.step : 2 * half_, aNext = down ? 2 * half_ : a.step;
        const uint32_t bRepeat = down ? b.step : 2 * half_, bNext = down ? 2 * half_ : b.step;
        const AscendC::BinaryRepeatParams strides(1, 1, 1, 8 * (down ? 1 : 2 * half_), 8 * aRepeat, 8 * bRepeat);
        for (uint32_t i = 0; i < Least(half_, blocks); ++i) {
            Repeat<op>(dst.first[i * (down ? 2 * half_ : 1) * kSquareSide], a.first[i * aNext * kSquareSide],
                       b.first[i * bNext * kSquareSide], lanes_, Greatest(half_, blocks), strides);
        }
    }

private:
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

// Writes a slab of Q E and K E for every level. `spare` is four squares.
__aicore__ __inline__ void WriteLevels(TileIo& io, const Task& task, const Floats& sums, const Floats (&spare)[4],
                                       const Tile& slab) {
    const Floats &q = spare[0], &factors = spare[1], &k = spare[2], &decayed = spare[3];
    io.Read(q, task.Q(), slab);
    io.Read(k, task.K(), slab);
    for (uint32_t level = 0; level < LevelsOf(slab.rows); ++level) {
        LevelFactors(factors, sums, level, slab);
        AscendC::Mul(decayed, q, factors, slab.Count());
        io.Write(LevelQueries(task, level), decayed, slab);
        AscendC::Mul(decayed, k, factors, slab.Count());
        io.Write(LevelKeys(task, level), decayed, slab);
    }
}

// A bit for each entry of a square: whether it is one of a level's pairs. Level kKdaLevels stands for the diagonal.
class LevelMasks {
public:
    __aicore__ __inline__ explicit LevelMasks(AscendC::TPipe& pipe)
        : bits_(AllocateBits(pipe, (kKdaLevels + 1) * kSquareFloats)) {
        const AscendC::LocalTensor<uint64_t> rows = bits_.ReinterpretCast<uint64_t>();
        for (uint32_t row = 0; row < kDeltaChunk; ++row) {
            for (uint32_t level = 0, half = 1; level < kKdaLevels; ++level, half *= 2) {
                const uint64_t earlier = ((uint64_t{1} << half) - 1) << (row / (2 * half) * 2 * half);
                rows.SetValue(level * kDeltaChunk + row, (row & half) != 0 ? earlier : 0);
            }
            rows.SetValue(kKdaLevels * kDeltaChunk + row, uint64_t{1} << row);
        }
    }

    // dst takes src at the level's pairs. Elsewhere it keeps its values, or becomes zero.
    __aicore__ __inline__ void Merge(const Floats& dst, const Floats& src, uint32_t level, const Tile& square) const {
        AscendC::Select(dst, Of(level), src, dst, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, Count(square));
    }

    __aicore__ __inline__ void Pick(const Floats& dst, const Floats& src, uint32_t level, const Tile& square) const {
        AscendC::Select(dst, Of(level), src, 0.0f, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, Count(square));
    }

private:
    __aicore__ __inline__ Bits Of(uint32_t level) const { return bits_[level * kSquareFloats / 8]; }
    __aicore__ __inline__ static uint32_t Count(const Tile& square) { return square.rows * square.pitch; }

    Bits bits_;
};

}  // namespace mindspeed_ops
