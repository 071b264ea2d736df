// Square tiles of up to 64 tokens by 64: triangular masks, and the inverse of a unit triangle.
#pragma once

#include "broadcast.h"
#include "select.h"

namespace mindspeed_ops {

constexpr uint32_t kSquareSide = kRepeatFloats;
constexpr uint32_t kSquareFloats = kSquareSide * kSquareSide;

__aicore__ __inline__ Tile Square(uint32_t side) {
    return {0, 0, side, side, kSquareSide};
}

__aicore__ __inline__ Floats AllocateSquare(AscendC::TPipe& pipe) {
    return AllocateTile(pipe, {kSquareSide, kSquareSide, kSquareSide, 1});
}

__aicore__ __inline__ void RowSums(const Floats& sums, const Floats& data, const Tile& square) {
    AscendC::WholeReduceSum(sums, data, static_cast<int32_t>(square.cols), static_cast<int32_t>(square.rows), 1, 1, 8);
}

// dst = src, for rectangles of up to 64 columns that start on a block. An integer sum keeps all bits.
__aicore__ __inline__ void CopyRows(const Operand& dst, const Operand& src, uint32_t rows, uint32_t cols) {
    AscendC::Adds(dst.data.ReinterpretCast<int32_t>(), src.data.ReinterpretCast<int32_t>(), 0, uint64_t{cols}, rows,
                  AscendC::UnaryRepeatParams(1, 1, dst.RowBlocks(), src.RowBlocks()));
}

// dst = src where a bit is set, and `otherwise` elsewhere, in whole rows of a square.
__aicore__ __inline__ void PickRows(const Floats& dst, const Operand& src, const Bits& bits, uint32_t rows,
                                    float otherwise = 0.0f) {
    AscendC::Select(dst, bits, src.data, otherwise, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, uint64_t{kSquareSide},
                    rows, AscendC::BinaryRepeatParams(1, src.colStep, 1, 8, src.RowBlocks(), 8));
}

class Triangle {
public:
    // Substitute spreads this many columns of factors at a time.
    static constexpr uint32_t kSpreadCols = 16;

    __aicore__ __inline__ explicit Triangle(AscendC::TPipe& pipe) : bits_(AllocateBits(pipe, 3 * kSquareFloats)) {
        const AscendC::LocalTensor<uint64_t> rows = bits_.ReinterpretCast<uint64_t>();
        for (uint32_t row = 0; row < kSquareSide; ++row) {
            const uint64_t diagonal = uint64_t{1} << row;
            rows.SetValue(row, diagonal - 1);
            rows.SetValue(kSquareSide + row, (diagonal - 1) | diagonal);
            rows.SetValue(2 * kSquareSide + row, ~diagonal);
        }
    }

    // Each has a bit for every entry of a square: col < row, col <= row, and col != row.
    __aicore__ __inline__ Bits Below() const { return bits_; }
    __aicore__ __inline__ Bits Lower() const { return bits_[kSquareFloats / 8]; }
    __aicore__ __inline__ Bits OffDiagonal() const { return bits_[2 * kSquareFloats / 8]; }

    // Inverts I - x in place, for an x that is zero above its diagonal. The diagonal is not read. This is substitution,
    // in float: series and repeated squaring pass through huge terms when keys repeat.
    //
    // With a `block` smaller than the square, it inverts only the diagonal blocks of that size, and multiplies what
    // lies left of each by its inverse. `packed` needs block * kSpreadCols floats, and `spread` eight times as many.
    __aicore__ __inline__ void Substitute(const Floats& x, const Tile& square, uint32_t block, const Floats& packed,
                                          const Floats& spread) const {
        for (uint32_t first = 0; first + 1 < square.rows; first += kSpreadCols) {
            const uint32_t end = Least((first / block + 1) * block, square.rows), rows = end - first;
            CopyRows({packed, kSpreadCols, 1}, Full(x[first * kSquareSide + first], square), rows, kSpreadCols);
            Spread(spread, packed, {0, 0, rows * kSpreadCols, 1, 1});
            // Row j is final, and each later row i gains x[i, j] times it. The 1 on its diagonal leaves x[i, j] as it
            // is.
            for (uint32_t j = first; j < Least(first + kSpreadCols, end - 1); ++j) {
                const Operand factors{spread[((j + 1 - first) * kSpreadCols + j - first) * kBlockFloats],
                                      kSpreadCols * kBlockFloats, 0};
                Elementwise<Arithmetic::kMulAdd>(Full(x[(j + 1) * kSquareSide], square), EachRow(x[j * kSquareSide]),
                                                 factors, {0, 0, end - 1 - j, j, kSquareSide});
            }
        }
        PickRows(x, Full(x, square), OffDiagonal(), square.rows, 1.0f);
    }

private:
    Bits bits_;
};

}  // namespace mindspeed_ops
