#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// The score's weight and its gradient stay in the unified buffer, and so do a few values for each source.
constexpr int64_t kMaxAttnResCols = 12288;
constexpr int64_t kMaxResidualBlocks = 63;
// The most tokens of a tile. A value for each of them fills one row of a table over the sources.
constexpr uint32_t kBandTokens = kPitchMultiple;
// As TileIo has it.
constexpr uint32_t kSourceTileElements = 4096;

// Serves both directions.
struct AttnResTiling {
    int64_t tokens;
    int64_t cols;
    // The sources are the blocks, and then the prefix sum.
    uint32_t blocks;
    // A tile has several rows only if they are whole.
    TileShape tile;
    // Of the weight, which is repeated for each row of a tile.
    uint32_t weightFloats;
    FloatType type;
    FloatType weightType;
    float eps;
    float inverseCols;
};

}  // namespace mindspeed_ops
