#pragma once

#include "../../common/layout.h"

namespace mindspeed_ops {

// A core holds this many routing weights at a time. No tile has more rows.
constexpr uint32_t kRouteWindow = 256;
// The product sums this many rows of its result at a time.
constexpr uint32_t kExpertBandRows = 1024;

struct ExpertProductTiling {
    // The result is [groups, rows]. A group adds up `terms` experts, and `sharers` ids in a row use one row of x.
    int64_t groups;
    int64_t terms;
    int64_t sharers;
    int64_t experts;
    int64_t rows;
    int64_t cols;
    int64_t idBytes;
    TileShape tile;
    FloatType xType;
    FloatType matrixType;
    FloatType routeType;
};

struct ExpertReduceTiling {
    int64_t tokens;
    int64_t terms;
    int64_t cols;
    TileShape tile;
    FloatType type;
    FloatType routeType;
};

}  // namespace mindspeed_ops
