// A vector core's reads and writes of a chunk, and the small arithmetic that the stages share.
#pragma once

#include "../../common/vector/tile_io.h"
#include "../../common/vector/triangle.h"
#include "task.h"

namespace mindspeed_ops {

// exp of this is below any float's precision. A lower g would cost the differences of G theirs.
constexpr float kLeastGate = -100.0f;
// To normalise is to divide by the root of this plus the sum of the squares, as l2norm does.
constexpr float kNormEpsilon = 1e-6f;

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

// Copies in what ChunkCube::MultiplyDiagonal has written, without the junk beside a last block that is not whole.
__aicore__ __inline__ void CopyDiagonalBlocks(const Bytes& dst, const Matrix& src, uint32_t rows) {
    const uint32_t rest = rows % kDiagonalCols, whole = rows - rest;
    if (whole > 0) src.CopyIn(dst, {0, 0, whole, kDiagonalCols, kDiagonalCols});
    if (rest > 0) src.CopyIn(dst[whole * kDiagonalCols * sizeof(float)], {whole, 0, rest, rest, kDiagonalCols});
}

// A float for each token, in the order of Task::ScalarRows. Without the norm, the last two are 1.
struct TokenScalars {
    Floats beta;
    Floats keyRstd;
    Floats queryRstd;

    __aicore__ __inline__ explicit TokenScalars(const Floats& rows)
        : beta(rows), keyRstd(rows[kDeltaChunk]), queryRstd(rows[2 * kDeltaChunk]) {}
};

// A factor for each row of a chunk.
class RowFactors {
public:
    __aicore__ __inline__ explicit RowFactors(AscendC::TPipe& pipe)
        : blocks_(AllocateFloats(pipe, kDeltaChunk * (kBlockFloats + 2))) {}

    __aicore__ __inline__ const RowFactors& Set(const Floats& values) const {
        Spread(blocks_, values, Square(kDeltaChunk));
        return *this;
    }

    // Each row's factor is `times` a b.
    __aicore__ __inline__ const RowFactors& Set(float times, const Floats& a, const Floats* b = nullptr) const {
        const Floats product = blocks_[kDeltaChunk * kBlockFloats];
        if (b != nullptr) AscendC::Mul(product, a, *b, kDeltaChunk);
        if (b == nullptr || times != 1.0f) AscendC::Muls(product, b == nullptr ? a : product, times, kDeltaChunk);
        return Set(product);
    }

    __aicore__ __inline__ Operand Of(const Tile& band) const { return PerRow(blocks_[band.row * kBlockFloats]); }

private:
    Floats blocks_;
};

// Entry (i, j) is multiplied by ofRows[i] ofCols[j].
__aicore__ __inline__ void ScalePairs(const Floats& pairs, const RowFactors& spare, const Floats& ofRows,
                                      const Floats& ofCols, const Tile& square) {
    Scale(pairs, spare.Set(ofRows).Of(square), square);
    Scale(pairs, EachRow(ofCols), square);
}

// Its buffers fill the first 64 KiB of UB, which has banks of its own, so a stage makes it first.
class ChunkIo : public TileIo {
public:
    // This is the most floats that one write takes. Most tiles leave in 16 bits, and so fit whole.
    static constexpr uint32_t kWriteFloats = kElements / 2;

    __aicore__ __inline__ explicit ChunkIo(AscendC::TPipe& pipe) : TileIo(pipe, {3, kElements}, {2, kWriteFloats}) {}

    __aicore__ __inline__ void WriteAnyType(const Matrix& dst, const Floats& src, const Tile& tile) {
        const uint32_t height = dst.type == kFloat32 ? kWriteFloats / tile.pitch : tile.rows;
        for (uint32_t row = 0; row < tile.rows; row += height)
            Write(dst, src[row * tile.pitch],
                  tile.WithRows({tile.row + row, tile.row + Least(row + height, tile.rows)}));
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
};

// The arithmetic and the copies of values that a chunk has one of for each token.
class PerToken {
public:
    __aicore__ __inline__ PerToken(AscendC::TPipe& pipe, ChunkIo& io)
        : io_(io),
          column_(AllocateFloats(pipe, kDeltaChunk * kPitchMultiple)),
          rowStarts_(AllocateOffsets(pipe)),
          diagonal_(AllocateOffsets(pipe)),
          zeros_(AllocateOffsets(pipe)) {
        for (uint32_t row = 0; row < kDeltaChunk; ++row) {
            rowStarts_.SetValue(row, row * kPitchMultiple * sizeof(float));
            diagonal_.SetValue(row, (row * kDiagonalCols + row % kDiagonalCols) * sizeof(float));
        }
        AscendC::Duplicate(zeros_.ReinterpretCast<int32_t>(), 0, kDeltaChunk);
    }

    // g and beta have a token's heads side by side, so each value travels in a block of its own. A copy that starts
    // inside a block pays for a whole line, so it takes the earlier heads of the block along. Past the rows, and for a
    // matrix that is absent, dst gets `otherwise`.
    __aicore__ __inline__ void ReadColumn(const Floats& dst, const Matrix& src, const Task& task,
                                          float otherwise = 0.0f) {
        if (task.Rows() < kDeltaChunk || !src.Present()) AscendC::Duplicate(dst, otherwise, kDeltaChunk);
        if (!src.Present()) return;
        const uint32_t earlier = static_cast<uint32_t>(task.chunk.head % kPitchMultiple);
        io_.Read(column_, src, {0, -int64_t{earlier}, task.Rows(), earlier + 1, kPitchMultiple});
        AscendC::Gather(dst, column_, rowStarts_, earlier * sizeof(float), task.Rows());
    }

    // The diagonal of up to 64 rows of what ChunkCube::MultiplyDiagonal has written.
    __aicore__ __inline__ void ReadDiagonal(const Floats& dst, const Matrix& src, uint32_t rows) {
        CopyDiagonalBlocks(io_.BeginBorrow(), src, rows);
        AscendC::Gather(dst, io_.EndBorrow(), diagonal_, 0, rows);
        io_.Return();
    }

    __aicore__ __inline__ void WriteColumn(const Matrix& dst, const Floats& src, uint32_t rows) {
        constexpr uint32_t blocks = kPitchMultiple / kBlockFloats;
        AscendC::Brcb(column_, src, (rows + 7) / 8, AscendC::BrcbRepeatParams(blocks, 8 * blocks));
        io_.Write(dst, column_, {0, 0, rows, 1, kPitchMultiple});
    }

    // Fills dst with values[index]. GetValue would make the scalar unit wait, and stop the copies that it runs ahead
    // with.
    __aicore__ __inline__ void Broadcast(const Floats& dst, const Floats& values, uint32_t index) const {
        AscendC::Gather(dst, values, zeros_, index * sizeof(float), kDeltaChunk);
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
    __aicore__ __inline__ void SumUpTo(const Floats& sums, const Floats& values, const Bits& mask,
                                       const Floats& scratch, const Tile& square) const {
        PickRows(scratch, EachRow(values), mask, square.rows);
        SumRows(sums, scratch, square);
    }

    // Turns the sums of the squares of k and q, which lie in the places of their rstd, into those.
    __aicore__ __inline__ void TakeRstd(const TokenScalars& scalars, float epsilon) const {
        const Floats both = scalars.keyRstd;
        AscendC::Adds(both, both, epsilon, 2 * kDeltaChunk);
        AscendC::Sqrt(both, both, 2 * kDeltaChunk);
        Invert(scalars);
    }

    __aicore__ __inline__ void Invert(const TokenScalars& scalars) const {
        AscendC::Duplicate(column_, 1.0f, 2 * kDeltaChunk);
        AscendC::Div(scalars.keyRstd, column_, scalars.keyRstd, 2 * kDeltaChunk);
    }

private:
    using Offsets = AscendC::LocalTensor<uint32_t>;

    __aicore__ __inline__ static Offsets AllocateOffsets(AscendC::TPipe& pipe) {
        return AllocatePerToken(pipe).ReinterpretCast<uint32_t>();
    }

    ChunkIo& io_;
    Floats column_;
    Offsets rowStarts_, diagonal_, zeros_;
};

}  // namespace mindspeed_ops
