// Arithmetic between tiles, single rows and per-row values, and reductions along either axis.
#pragma once

#include "tile.h"

namespace mindspeed_ops {

// An operand's steps locate its element (row, col).
struct Operand {
    Floats data;
    uint32_t rowStep;
    uint32_t colStep;

    __aicore__ __inline__ Floats At(uint32_t row, uint32_t col) const { return data[row * rowStep + col * colStep]; }
    __aicore__ __inline__ uint32_t RowBlocks() const { return rowStep / kBlockFloats; }
    __aicore__ __inline__ uint32_t RepeatBlocks() const { return colStep * 8; }
};

__aicore__ __inline__ Operand Full(const Floats& data, const Tile& tile) {
    return {data, tile.pitch, 1};
}

// The same row for every row.
__aicore__ __inline__ Operand EachRow(const Floats& row) {
    return {row, 0, 1};
}

// One value for each row, as Spread leaves them.
__aicore__ __inline__ Operand PerRow(const Floats& blocks) {
    return {blocks, kBlockFloats, 0};
}

// Fills a block with each row's value. It writes whole groups of eight rows.
__aicore__ __inline__ void Spread(const Floats& blocks, const Floats& values, const Tile& tile) {
    AscendC::Brcb(blocks, values, (tile.rows + 7) / 8, AscendC::BrcbRepeatParams(1, 8));
}

enum class Arithmetic { kAdd, kSub, kMul, kDiv, kMax, kMulAdd };

template <Arithmetic op>
__aicore__ __inline__ void Repeat(const Floats& dst, const Floats& a, const Floats& b, uint32_t lanes, uint32_t repeats,
                                  const AscendC::BinaryRepeatParams& strides) {
    if (lanes == 0 || repeats == 0) return;
    const uint64_t mask = lanes;
    if constexpr (op == Arithmetic::kAdd) {
        AscendC::Add(dst, a, b, mask, repeats, strides);
    } else if constexpr (op == Arithmetic::kSub) {
        AscendC::Sub(dst, a, b, mask, repeats, strides);
    } else if constexpr (op == Arithmetic::kDiv) {
        AscendC::Div(dst, a, b, mask, repeats, strides);
    } else if constexpr (op == Arithmetic::kMax) {
        AscendC::Max(dst, a, b, mask, repeats, strides);
    } else if constexpr (op == Arithmetic::kMul) {
        AscendC::Mul(dst, a, b, mask, repeats, strides);
    } else {
        AscendC::MulAddDst(dst, a, b, mask, repeats, strides);
    }
}

// dst = a op b, or dst + a * b, on the tile's own elements and none of its junk. Only b may be PerRow.
template <Arithmetic op>
__aicore__ __inline__ void Elementwise(const Operand& dst, const Operand& a, const Operand& b, const Tile& tile) {
    if (tile.pitch <= kNarrowCols) {
        const AscendC::BinaryRepeatParams down(1, 1, b.colStep, dst.RowBlocks(), a.RowBlocks(), b.RowBlocks());
        for (uint32_t col = 0; col < tile.cols; col += kRepeatFloats) {
            Repeat<op>(dst.At(0, col), a.At(0, col), b.At(0, col), Least(kRepeatFloats, tile.cols - col), tile.rows,
                       down);
        }
        return;
    }
    const AscendC::BinaryRepeatParams along(1, 1, b.colStep, 8, 8, b.RepeatBlocks());
    const uint32_t tail = tile.cols / kRepeatFloats * kRepeatFloats;
    for (uint32_t row = 0; row < tile.rows; ++row) {
        Repeat<op>(dst.At(row, 0), a.At(row, 0), b.At(row, 0), kRepeatFloats, tail / kRepeatFloats, along);
        Repeat<op>(dst.At(row, tail), a.At(row, tail), b.At(row, tail), tile.cols - tail, 1, along);
    }
}

__aicore__ __inline__ void Scale(const Floats& data, const Operand& factor, const Tile& tile) {
    Elementwise<Arithmetic::kMul>(Full(data, tile), Full(data, tile), factor, tile);
}

__aicore__ __inline__ void Shift(const Floats& data, const Operand& offset, const Tile& tile) {
    Elementwise<Arithmetic::kAdd>(Full(data, tile), Full(data, tile), offset, tile);
}

// Adds every row of the tile to `total`. The chip lets one repeat read the last one's result only as the second source.
__aicore__ __inline__ void AccumulateRows(const Floats& total, const Floats& data, const Tile& tile) {
    Elementwise<Arithmetic::kAdd>(EachRow(total), Full(data, tile), EachRow(total), tile);
}

__aicore__ __inline__ uint32_t RowDotScratchFloats(const TileShape& shape) {
    return shape.pitch <= kNarrowCols ? shape.rows * kRepeatFloats : kFoldFloats;
}

// dots[row] = a[row] . b[row]. The products fold onto one repeat before the slow reduction, which runs once a row.
__aicore__ __inline__ void RowDots(const Floats& dots, const Floats& a, const Floats& b, const Floats& scratch,
                                   const Tile& tile) {
    const uint32_t lanes = Least(kRepeatFloats, tile.cols);
    if (tile.pitch <= kNarrowCols) {
        const uint32_t rowBlocks = Full(a, tile).RowBlocks();
        const AscendC::BinaryRepeatParams down(1, 1, 1, 8, rowBlocks, rowBlocks);
        Repeat<Arithmetic::kMul>(scratch, a, b, lanes, tile.rows, down);
        for (uint32_t col = lanes; col < tile.cols; col += kRepeatFloats) {
            Repeat<Arithmetic::kMulAdd>(scratch, a[col], b[col], Least(kRepeatFloats, tile.cols - col), tile.rows,
                                        down);
        }
        AscendC::WholeReduceSum(dots, scratch, static_cast<int32_t>(lanes), static_cast<int32_t>(tile.rows), 1, 1, 8);
        return;
    }
    const uint32_t fold = Least(kFoldFloats, tile.cols / lanes * lanes);
    const AscendC::BinaryRepeatParams ontoFirst(1, 1, 1, 0, 8, 0);
    for (uint32_t row = 0; row < tile.rows; ++row) {
        const uint32_t start = row * tile.pitch;
        AscendC::Mul(scratch, a[start], b[start], static_cast<int32_t>(fold));
        for (uint32_t col = fold; col < tile.cols; col += fold) {
            AscendC::MulAddDst(scratch, a[start + col], b[start + col],
                               static_cast<int32_t>(Least(fold, tile.cols - col)));
        }
        Repeat<Arithmetic::kAdd>(scratch, scratch[kRepeatFloats], scratch, kRepeatFloats, fold / lanes - 1, ontoFirst);
        AscendC::WholeReduceSum(dots[row], scratch, static_cast<int32_t>(lanes), 1, 1, 1, 8);
    }
}

}  // namespace mindspeed_ops
