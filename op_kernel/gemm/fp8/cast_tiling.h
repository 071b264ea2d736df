// What tiling tells the cast to FP8.
#pragma once

#include "../../common/fp8_layout.h"
#include "../../common/layout.h"

namespace mindspeed_ops {

// These are the sets of elements that can share a scale.
enum class Fp8Sharing : uint32_t {
    // A block of one row, or all of that row.
    kRow,
    // A block of one column.
    kColumn,
    // A block each way.
    kSquare,
};

struct Fp8CastTiling {
    int64_t rows;
    int64_t cols;
    // A task has this many columns, and up to a block of rows. No scale serves two tasks.
    int64_t taskCols;
    uint32_t taskRows;
    Fp8Sharing sharing;
    FloatType type;
    bool powersOfTwo;
};

}  // namespace mindspeed_ops
