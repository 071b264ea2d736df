#pragma once

#include "../common/layout.h"
#include "../common/swiglu_constants.h"

namespace mindspeed_ops {

struct SwigluTiling {
    int64_t rows;
    // The gate has this many columns, and so has up.
    int64_t cols;
    TileShape tile;
    FloatType type;
    SwigluConstants constants;
    // Without a tensor of its own, up is the second half of the gate's rows.
    uint32_t isUpApart;
};

}  // namespace mindspeed_ops
