#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// What SoftCap allocates.
constexpr uint32_t kSoftCapTiles = 3;

struct SituTiling {
    int64_t rows;
    // Of each half.
    int64_t cols;
    TileShape tile;
    FloatType type;
    float beta;
    // Zero if up has no cap.
    float linearBeta;
};

}  // namespace mindspeed_ops
