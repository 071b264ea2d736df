// The sum or the maximum of each row of a tile.
#pragma once

#include "broadcast.h"

namespace mindspeed_ops {

// Joins the far part of `length` floats onto the near part, in dst, which may be src. Returns the new length.
template <Arithmetic op>
__aicore__ __inline__ uint32_t Halve(const Floats& dst, const Floats& src, uint32_t length, bool inPlace) {
    // An odd number of repeats apart, the two sources lie in different bank groups.
    const uint32_t kept = (RoundUp(length, 2 * kRepeatFloats) / (2 * kRepeatFloats) | 1) * kRepeatFloats;
    const uint32_t joined = length - kept, whole = joined / kRepeatFloats * kRepeatFloats;
    const AscendC::BinaryRepeatParams along;
    if (!inPlace && whole < kept) CopyFloats(dst[whole], src[whole], kept - whole);
    Repeat<op>(dst, src, src[kept], kRepeatFloats, whole / kRepeatFloats, along);
    Repeat<op>(dst[whole], src[whole], src[kept + whole], joined - whole, 1, along);
    return kept;
}

template <Arithmetic op>
__aicore__ __inline__ void ReduceRepeats(const Floats& results, const Floats& data, uint32_t lanes, uint32_t repeats,
                                         uint32_t repeatBlocks) {
    const int32_t mask = lanes, count = repeats, stride = repeatBlocks;
    if constexpr (op == Arithmetic::kAdd) {
        AscendC::WholeReduceSum(results, data, mask, count, 1, 1, stride);
    } else {
        AscendC::WholeReduceMax(results, data, mask, count, 1, 1, stride, AscendC::ReduceOrder::ORDER_ONLY_VALUE);
    }
}

// op is kAdd or kMax. A row folds onto one repeat before the slow reduction. scratch takes a repeat for each row, and
// half a row and one more repeat besides; as much as the tile is always enough.
template <Arithmetic op>
__aicore__ __inline__ void ReduceRows(const Floats& results, const Floats& data, const Floats& scratch,
                                      const Tile& tile) {
    const uint32_t rowBlocks = Full(data, tile).RowBlocks();
    if (tile.cols <= kRepeatFloats) return ReduceRepeats<op>(results, data, tile.cols, tile.rows, rowBlocks);
    if (tile.pitch <= kNarrowCols) {
        AscendC::Muls(scratch, data, 1.0f, kRepeatFloats, tile.rows, AscendC::UnaryRepeatParams(1, 1, 8, rowBlocks));
        const AscendC::BinaryRepeatParams down(1, 1, 1, 8, rowBlocks, 8);
        for (uint32_t col = kRepeatFloats; col < tile.cols; col += kRepeatFloats) {
            Repeat<op>(scratch, data[col], scratch, Least(kRepeatFloats, tile.cols - col), tile.rows, down);
        }
        return ReduceRepeats<op>(results, scratch, kRepeatFloats, tile.rows, 8);
    }
    // The last few repeats join in a chain, where each waits for the one before it.
    const AscendC::BinaryRepeatParams ontoFirst(1, 1, 1, 0, 8, 0);
    for (uint32_t row = 0; row < tile.rows; ++row) {
        const Floats folded = scratch[row * kRepeatFloats];
        uint32_t length = Halve<op>(folded, data[row * tile.pitch], tile.cols, false);
        while (length > kFoldFloats + kRepeatFloats) length = Halve<op>(folded, folded, length, true);
        Repeat<op>(folded, folded[kRepeatFloats], folded, kRepeatFloats, length / kRepeatFloats - 1, ontoFirst);
    }
    ReduceRepeats<op>(results, scratch, kRepeatFloats, tile.rows, 8);
}

// data = exp(data - each row's value), for values as Spread leaves them.
__aicore__ __inline__ void ExpBelow(const Floats& data, const Floats& blocks, const Tile& tile) {
    Elementwise<Arithmetic::kSub>(Full(data, tile), Full(data, tile), PerRow(blocks), tile);
    AscendC::Exp(data, data, tile.Count());
}

}  // namespace mindspeed_ops
