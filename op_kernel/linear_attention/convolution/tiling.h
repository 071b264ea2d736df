#pragma once

#include "../../common/layout.h"

namespace mindspeed_ops {

constexpr uint32_t kMaxTaps = 8;
// The weight's gradient is summed as one row of a matrix.
constexpr int64_t kMaxConvChannels = kMaxMatrixCols / kMaxTaps;

// The state that ConvStep takes.
constexpr uint32_t kStepStateLength = 4;

// Serves both directions. In the backward, finalType is that of the final state's gradient.
struct ConvTiling {
    SequenceLayout sequences;
    // The size of an entry of seq_idx, or 0 without it.
    int64_t labelBytes;
    int64_t channels;
    // The tokens are cut into this many slices, and the channels into strips of a tile's width.
    int64_t slices;
    TileShape tile;
    uint32_t taps;
    // The inputs that a state keeps for each channel.
    uint32_t stateLength;
    // For the update: whether the call is one that ConvStep takes.
    uint32_t isStep;
    uint32_t silu;
    FloatType xType;
    FloatType weightType;
    FloatType biasType;
    FloatType residualType;
    FloatType initialType;
    FloatType finalType;
};

}  // namespace mindspeed_ops
