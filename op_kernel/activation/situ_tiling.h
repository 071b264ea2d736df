#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// SoftCap allocates this many tiles.
constexpr uint32_t kSoftCapTiles = 3;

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
