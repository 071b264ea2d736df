// Scaling the rows of a piece of floats, which lie kFp8Block apart.
#pragma once

#include "../fp8_layout.h"
#include "broadcast.h"

namespace mindspeed_ops {

constexpr uint32_t kFp8SpreadFloats = 2 * kFp8Block * kBlockFloats;

// Each row has its own factor, or without `byRow` all have the first. `spread` has room for kFp8SpreadFloats.
//
// Going down one half of the rows, a repeat would write to the banks that the next one reads. So the repeats go in
// order, and each row's factor is spread twice.
__aicore__ __inline__ void ScaleFp8Rows(const Floats& values, const Floats& factors, const Floats& spread,
                                        uint32_t rows, bool byRow = true) {
    constexpr uint32_t kBandRows = kFp8Block / 2;
    for (uint32_t copy = 0; copy < (byRow ? 2 : 1); ++copy)
        AscendC::Brcb(spread[copy * kBlockFloats], factors, byRow ? (rows + 7) / 8 : 1,
                      AscendC::BrcbRepeatParams(2, 16));
    for (uint32_t row = 0; row < rows; row += kBandRows) {
        const Floats band = values[row * kFp8Block];
        Repeat<Arithmetic::kMul>(band, band, spread[byRow * row * 2 * kBlockFloats], kRepeatFloats,
                                 2 * Least(kBandRows, rows - row), AscendC::BinaryRepeatParams(1, 1, 0, 8, 8, byRow));
    }
}

}  // namespace mindspeed_ops
