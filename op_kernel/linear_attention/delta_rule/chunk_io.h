// A vector core's reads and writes of a chunk, and the small arithmetic that the stages share.
#pragma once

#include "../../common/vector/tile_io.h"
#include "../../common/vector/triangle.h"
#include "task.h"

namespace mindspeed_ops {

// exp of this is below any float's precision. A lower g would cost the differences of G theirs.
constexpr float kLeastGate = -100.0f;

__aicore__ __inline__ Floats AllocatePerToken(AscendC::TPipe& pipe) {
    return AllocateFloats(pipe, kDeltaChunk);
}

// Whole rows of a width that is a multiple of 16. A band starts on a multiple of 8 rows, and so do its rows' sums.
__aicore__ __inline__ TileWalk Bands(int64_t rows, uint32_t cols) {
    const uint32_t height = Least(TileIo::kElements / cols / kBlockFloats * kBlockFloats, kDeltaChunk);
    return TileWalk({height, cols, cols, 1}, {0, rows}, {0, cols});
}

// Rows that have a value for each token.
__aicore__ __inline__ Tile TokenRows(const Task& task, uint32_t count = 1) {
    return {0, 0, count, task.Rows(), kDeltaChunk};
}

// A factor for each row of a chunk.
class RowFactors {
public:
    __aicore__ __inline__ explicit RowFactors(AscendC::TPipe& pipe)
        : blocks_(AllocateFloats(pipe, kDeltaChunk * kBlockFloats)) {}

    __aicore__ __inline__ void Set(const Floats& values, float times = 1.0f) const {
        Spread(blocks_, values, Square(kDeltaChunk));
        if (times != 1.0f) AscendC::Muls(blocks_, blocks_, times, kDeltaChunk * kBlockFloats);
    }

    __aicore__ __inline__ Operand Of(const Tile& band) const { return PerRow(blocks_[band.row * kBlockFloats]); }

private:
    Floats blocks_;
};

class ChunkIo : public TileIo {
public:
    __aicore__ __inline__ explicit ChunkIo(AscendC::TPipe& pipe)
        : TileIo(pipe),
          column_(AllocateFloats(pipe, kDeltaChunk * kPitchMultiple)),
          rowStarts_(AllocatePerToken(pipe).ReinterpretCast<uint32_t>()),
          zeros_(AllocatePerToken(pipe).ReinterpretCast<uint32_t>()) {
        for (uint32_t row = 0; row < kDeltaChunk; ++row) rowStarts_.SetValue(row, row * kPitchMultiple * sizeof(float));
        AscendC::Duplicate(zeros_.ReinterpretCast<int32_t>(), 0, kDeltaChunk);
    }

    // g and beta have a token's heads side by side, so each value travels in a block of its own. Past the rows, and for
    // a matrix that is absent, dst gets `otherwise`.
    __aicore__ __inline__ void ReadColumn(const Floats& dst, const Matrix& src, uint32_t rows, float otherwise = 0.0f) {
        if (rows < kDeltaChunk || !src.Present()) AscendC::Duplicate(dst, otherwise, kDeltaChunk);
        if (!src.Present()) return;
        Read(column_, src, {0, 0, rows, 1, kPitchMultiple});
        AscendC::Gather(dst, column_, rowStarts_, 0, rows);
    }

    __aicore__ __inline__ void WriteColumn(const Matrix& dst, const Floats& src, uint32_t rows) {
        constexpr uint32_t blocks = kPitchMultiple / kBlockFloats;
        AscendC::Brcb(column_, src, (rows + 7) / 8, AscendC::BrcbRepeatParams(blocks, 8 * blocks));
        Write(dst, column_, {0, 0, rows, 1, kPitchMultiple});
    }

    // Fills dst with values[index]. GetValue would make the scalar unit wait, and stop the copies that it runs ahead
    // with.
    __aicore__ __inline__ void Broadcast(const Floats& dst, const Floats& values, uint32_t index) const {
        AscendC::Gather(dst, values, zeros_, index * sizeof(float), kDeltaChunk);
    }

    __aicore__ __inline__ void WriteInParts(const Parts<Matrix>& dst, const Floats& values, const Floats& scratch,
                                            const Tile& tile) {
        Write(dst.high, values, tile, &scratch);
        AscendC::Sub(scratch, values, scratch, tile.Count());
        Write(dst.low, scratch, tile);
    }

    // dst = src factor, and dst += src, for a src of floats.
    __aicore__ __inline__ void ReadTimes(const Floats& dst, const Matrix& src, const Operand& factor,
                                         const Tile& tile) {
        Elementwise<Arithmetic::kMul>(Full(dst, tile), Full(Borrow(src, tile), tile), factor, tile);
        Return();
    }

    __aicore__ __inline__ void ReadOnto(const Floats& dst, const Matrix& src, const Tile& tile) {
        AscendC::Add(dst, dst, Borrow(src, tile), tile.Count());
        Return();
    }

    // The sum of each row of a tile with a repeat for each. Two reductions by blocks beat one of whole repeats.
    __aicore__ __inline__ void SumRows(const Floats& sums, const Floats& data, const Tile& tile) const {
        if (tile.cols < kRepeatFloats) return RowSums(sums, data, tile);
        const int32_t rows = tile.rows, lanes = kRepeatFloats;
        AscendC::BlockReduceSum(column_, data, rows, lanes, 1, 1, 8);
        AscendC::BlockReduceSum(sums, column_, (rows + 7) / 8, lanes, 1, 1, 8);
    }

    // dots[row] = a[row] . b[row]
    __aicore__ __inline__ void DotRows(const Floats& dots, const Floats& a, const Floats& b, const Floats& scratch,
                                       const Tile& band) const {
        const Tile folded{0, 0, band.rows, Least(kRepeatFloats, band.cols), kRepeatFloats};
        Elementwise<Arithmetic::kMul>(Full(scratch, folded), Full(a, band), Full(b, band), folded);
        for (uint32_t col = kRepeatFloats; col < band.cols; col += kRepeatFloats) {
            const Tile part{0, 0, band.rows, Least(kRepeatFloats, band.cols - col), kRepeatFloats};
            Elementwise<Arithmetic::kMulAdd>(Full(scratch, folded), Full(a[col], band), Full(b[col], band), part);
        }
        SumRows(dots, scratch, folded);
    }

    // sums[i] = the sum of values[j] over the j that `mask` has in row i.
    __aicore__ __inline__ void SumUpTo(const Floats& sums, const Floats& values, const Floats& mask,
                                       const Floats& scratch, const Tile& square) const {
        Elementwise<Arithmetic::kMul>(Full(scratch, square), Full(mask, square), EachRow(values), square);
        SumRows(sums, scratch, square);
    }

private:
    Floats column_;
    AscendC::LocalTensor<uint32_t> rowStarts_;
    AscendC::LocalTensor<uint32_t> zeros_;
};

}  // namespace mindspeed_ops
