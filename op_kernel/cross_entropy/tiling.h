#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// Values for each row move to and from global memory this many rows at a time. No tile is taller.
constexpr uint32_t kBatchRows = 128;
// What ReduceRows needs for the widest tile, beyond a repeat for each row.
constexpr uint32_t kHalfRowFloats = kMaxTileCols / 2 + 2 * kRepeatFloats;

struct CrossEntropyTiling {
    int64_t rows;
    int64_t classes;
    int64_t ignoreIndex;
    int64_t labelBytes;
    TileShape tile;
    FloatType logitsType;
    // The rest is for the backward. Each factor of the gradient is kFloat32 or kAbsent.
    FloatType gradientType;
    FloatType weightsType;
    FloatType upstreamType;
    FloatType divisorType;
};

struct LossSumTiling {
    int64_t rows;
    TileShape tile;
    FloatType weightsType;
    uint32_t mean;
};

struct ScaleTiling {
    int64_t elements;
    TileShape tile;
    FloatType type;
};

}  // namespace mindspeed_ops
