// The router's weights [tokens, k], as factors for the rows of a tile.
#pragma once

#include "../../common/vector/broadcast.h"
#include "../../common/vector/stream.h"
#include "tiling.h"

namespace mindspeed_ops {

// Reads a window of the weights at a time: a copy for each token would cost as much as several kilobytes.
class RouteWeights {
public:
    __aicore__ __inline__ RouteWeights(AscendC::TPipe& pipe, GM_ADDR weights, int64_t count, FloatType type)
        : in_(pipe, {weights, count, type}, {1, kRouteWindow, kRouteWindow, 1}),
          values_(AllocateFloats(pipe, kRouteWindow)),
          blocks_(AllocateFloats(pipe, kRouteWindow * kBlockFloats)) {}

    __aicore__ __inline__ bool Present() const { return in_.Present(); }

    // A block for each of the `wanted` weights. The caller will want none from `end` on.
    __aicore__ __inline__ Floats Blocks(const Range& wanted, int64_t end) {
        if (wanted.begin < held_.begin || wanted.end > held_.end) {
            held_ = {wanted.begin, Least<int64_t>(wanted.begin + kRouteWindow, end)};
            const auto count = static_cast<uint32_t>(held_.Size());
            const Tile column{held_.begin, 0, count, 1, 1};
            in_.Start({0, 1}, held_);
            in_.Next(values_, PerRowTile(column));
            Spread(blocks_, values_, column);
        }
        return blocks_[static_cast<uint32_t>(wanted.begin - held_.begin) * kBlockFloats];
    }

private:
    TileReader in_;
    const Floats values_;
    const Floats blocks_;
    Range held_{};
};

}  // namespace mindspeed_ops
