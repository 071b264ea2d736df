// Square tiles of up to 64 tokens by 64: triangular masks, and the inverse of a unit triangle.
#pragma once

#include "broadcast.h"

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

class Triangle {
public:
    // The mask with the diagonal is the one without it, a row further on.
    __aicore__ __inline__ explicit Triangle(AscendC::TPipe& pipe)
        : ones_(AllocateFloats(pipe, kSquareFloats + kSquareSide)) {
        AscendC::Duplicate(ones_, 0.0f, kSquareFloats + kSquareSide);
        for (int32_t row = 1; row <= static_cast<int32_t>(kSquareSide); ++row)
            AscendC::Duplicate(ones_[row * kSquareSide], 1.0f, row);
    }

    // 1 where col < row, or where col <= row, and 0 elsewhere.
    __aicore__ __inline__ Floats Below() const { return ones_; }
    __aicore__ __inline__ Floats Lower() const { return ones_[kSquareSide]; }

    // x = the transpose of the inverse of I - a, where a is read only below its diagonal. Outside the square x is I.
    //
    // This is substitution, in float. Series and repeated squaring pass through huge terms when keys repeat.
    __aicore__ __inline__ void InvertTransposed(const Floats& x, const Floats& a, const Floats& scratch,
                                                const Tile& square) const {
        constexpr uint32_t kSpreadRows = kSquareFloats / (kSquareSide * kBlockFloats);
        AscendC::Sub(x, Lower(), Below(), kSquareFloats);
        for (uint32_t j = square.rows; j-- > 1;) {
            if (j == square.rows - 1 || j % kSpreadRows == kSpreadRows - 1) {
                const Tile entries{0, 0, (j % kSpreadRows + 1) * kSquareSide, 1, 1};
                Spread(scratch, a[j / kSpreadRows * kSpreadRows * kSquareSide], entries);
            }
            // Row j is final, and row i above it gains a[j, i] times it.
            Elementwise<Arithmetic::kMulAdd>(Full(x, square), EachRow(x[j * kSquareSide]),
                                             PerRow(scratch[j % kSpreadRows * kSquareSide * kBlockFloats]),
                                             square.WithRows({0, j}));
        }
    }

private:
    Floats ones_;
};

}  // namespace mindspeed_ops
