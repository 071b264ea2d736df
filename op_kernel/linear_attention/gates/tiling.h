#pragma once

#include "../../common/layout.h"

namespace mindspeed_ops {

// DeltaGates allocates these rows, and the scratch of Softplus. ChannelGate takes no more.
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

enum GateForm : uint32_t { kNoGate, kSoftplusGate, kBoundedGate };

// KDA's gate. Its parameters are float32, or absent.
struct ChannelGateLayout {
    GateForm form;
    float bound;
    FloatType aLogType;
    FloatType dtBiasType;
};

// Serves both directions. A core's task is one slice of the tokens, for one strip of a head's channels.
struct KdaGateTiling {
    int64_t tokens;
    int64_t heads;
    int64_t keyDim;
    int64_t slices;
    TileShape tile;
    ChannelGateLayout gate;
    FloatType type;
    FloatType yType;
};

}  // namespace mindspeed_ops
