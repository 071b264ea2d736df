#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// What DeltaGates allocates.
constexpr uint32_t kGateScratchTiles = 3;
constexpr uint32_t kGateParameterRows = 2;

// Serves both directions.
struct GatesTiling {
    // b as a matrix. A row holds `rowTokens` tokens: more than one where that fills a repeat.
    int64_t rows;
    int64_t cols;
    int64_t heads;
    uint32_t rowTokens;
    TileShape tile;
    FloatType type;
    FloatType aLogType;
    FloatType dtBiasType;
};

}  // namespace mindspeed_ops
