#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// What DeltaGates allocates.
constexpr uint32_t kGateScratchTiles = 3;
constexpr uint32_t kGateParameterRows = 2;

// Serves both directions.
struct GatesTiling {
    int64_t tokens;
    int64_t heads;
    TileShape tile;
    FloatType type;
    FloatType aLogType;
    FloatType dtBiasType;
};

}  // namespace mindspeed_ops
