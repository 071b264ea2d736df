#pragma once

#include "layout.h"

namespace mindspeed_ops {

struct ColumnSumTiling {
    int64_t rows;
    int64_t cols;
    TileShape tile;
    FloatType totalType;
};

}  // namespace mindspeed_ops
