#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// Serves both directions. In the backward, yType and sumType are those of the incoming gradients.
struct NormTiling {
    int64_t rows;
    int64_t cols;
    TileShape tile;
    // Set when a row does not fit one tile, so that its statistic takes a pass of its own.
    uint32_t twoPass;
    // 1 / cols for an RMS norm, 1 for an L2 norm.
    float squareScale;
    float epsilon;
    uint32_t siluGate;
    uint32_t roundSum;
    uint32_t xIsNormalised;
    FloatType xType;
    FloatType residualType;
    FloatType gateType;
    FloatType weightType;
    FloatType biasType;
    FloatType yType;
    FloatType sumType;
    FloatType dresidualType;
};

}  // namespace mindspeed_ops
