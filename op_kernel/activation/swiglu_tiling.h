#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

struct SwigluTiling {
    int64_t rows;
    // Each half has this many columns.
    int64_t cols;
    TileShape tile;
    FloatType type;
    float alpha;
    float limit;
    float upBias;
};

}  // namespace mindspeed_ops
