#pragma once

#include "../common/soft_cap_tiling.h"

namespace mindspeed_ops {

struct SituTiling {
    int64_t rows;
    // Each half has this many columns.
    int64_t cols;
    TileShape tile;
    FloatType type;
    float beta;
    // It is zero if up has no cap.
    float linearBeta;
};

}  // namespace mindspeed_ops
