#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

constexpr uint32_t kMinTaps = 2;
constexpr uint32_t kMaxTaps = 8;

// Serves both directions. In the backward, finalType is that of the final state's gradient.
struct ConvTiling {
    SequenceLayout sequences;
    int64_t channels;
    // The tokens are cut into this many slices, and the channels into strips of a tile's width.
    int64_t slices;
    TileShape tile;
    uint32_t taps;
    uint32_t silu;
    FloatType xType;
    FloatType weightType;
    FloatType biasType;
    FloatType residualType;
    FloatType initialType;
    FloatType finalType;
};

}  // namespace mindspeed_ops
