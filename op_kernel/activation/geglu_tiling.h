#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

struct GegluTiling {
    int64_t rows;
    int64_t cols;
    TileShape tile;
    FloatType type;
};

}  // namespace mindspeed_ops
