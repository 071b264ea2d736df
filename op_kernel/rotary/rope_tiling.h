#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

constexpr int64_t kMaxRopePairs = 1024;
// Each of the backward's two buffers for the channels that do not rotate.
constexpr uint32_t kRopePingPongBytes = 24 * 1024;

// Serves both directions. A row is one head of one token.
struct RopeTiling {
    int64_t tokens;
    int64_t heads;
    // Rows start `width` elements apart, and their rotary channels `first` elements in.
    int64_t width;
    int64_t first;
    // Of the rotary channels; of cos and sin, at half its pitch; and of the other channels, with no rows if none move.
    TileShape tile;
    TileShape table;
    TileShape rest;
    FloatType xType;
    FloatType tableType;
    // Absent unless cos and sin get gradients, which need the rotary channels as they were.
    FloatType keptType;
};

}  // namespace mindspeed_ops
