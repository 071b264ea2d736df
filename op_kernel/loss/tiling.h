#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// Values for each row move to and from global memory this many rows at a time. No tile is taller.
constexpr uint32_t kBatchRows = 128;
// LossBatch allocates this many floats.
constexpr uint32_t kLossBatchFloats = 6 * kBatchRows;
// The forward takes a longer row than this by itself, in strips of this many bytes.
constexpr int64_t kMaxShortRow = 8192;
constexpr uint32_t kStripBytes = 32 * 1024;
// What ReduceRows needs for a short row, beyond a repeat for each row.
constexpr uint32_t kHalfRowFloats = kMaxShortRow / 2 + 2 * kRepeatFloats;

struct CrossEntropyTiling {
    int64_t rows;
    // The logits have `classes` of a vocabulary of `allClasses`, from `firstClass` on.
    int64_t classes;
    int64_t firstClass;
    int64_t allClasses;
    int64_t ignoreIndex;
    int64_t labelBytes;
    TileShape tile;
    FloatType logitsType;
    FloatType gradientType;
    // The one factor of a gradient that the forward writes.
    float gradientScale;
    // The backward's factors, each kFloat32 or kAbsent.
    FloatType weightsType;
    FloatType upstreamType;
    FloatType divisorType;
};

struct LossMergeTiling {
    int64_t rows;
    int64_t ranks;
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
