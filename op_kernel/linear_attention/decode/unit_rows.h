// The delta rule's norm of q and k: x / sqrt(x . x + 1e-6) for each row of a tile.
#pragma once

#include "../../common/vector/broadcast.h"

namespace mindspeed_ops {

// It allocates what BufferPlan calls RowDots() and PerRow(2 + kBlockFloats).
class UnitRows {
public:
    __aicore__ __inline__ UnitRows(AscendC::TPipe& pipe, const TileShape& shape)
        : scratch_(AllocateFloats(pipe, RowDotScratchFloats(shape))),
          lengths_(AllocateFloats(pipe, shape.rows)),
          factors_(AllocateFloats(pipe, shape.rows)),
          blocks_(AllocateFloats(pipe, RoundUp(shape.rows, 8) * kBlockFloats)) {}

    // Multiplying the rows by these factors normalises them. It holds until the next call.
    __aicore__ __inline__ Operand Factors(const Floats& x, const Tile& tile) {
        const int32_t rows = static_cast<int32_t>(tile.rows);
        RowDots(lengths_, x, x, scratch_, tile);
        AscendC::Adds(lengths_, lengths_, 1e-6f, rows);
        AscendC::Sqrt(lengths_, lengths_, rows);
        AscendC::Duplicate(factors_, 1.0f, rows);
        AscendC::Div(factors_, factors_, lengths_, rows);
        Spread(blocks_, factors_, tile);
        return PerRow(blocks_);
    }

private:
    const Floats scratch_;
    const Floats lengths_;
    const Floats factors_;
    const Floats blocks_;
};

}  // namespace mindspeed_ops
