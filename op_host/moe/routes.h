// Tiling for the kernels that weight rows by the router's choices.
#pragma once

#include "../../op_kernel/moe/experts/tiling.h"
#include "../common/row_tiles.h"

namespace mindspeed_ops {

// RouteWeights: its stream, its values and their blocks.
constexpr int64_t kRouteFloats = kRouteWindow * (2 + kBlockFloats);

// This width suits a sum of rows for each token. With fewer tokens than cores, narrower strips give the others work.
inline int64_t StripForTokens(const Platform& platform, int64_t tokens, int64_t cols) {
    constexpr int64_t kMaxStrip = 4096, kMinStrip = 1024;
    const int64_t share = cols * tokens / platform.vectorCores / kMinStrip * kMinStrip;
    return StripWidth(cols, std::clamp(share, kMinStrip, kMaxStrip));
}

}  // namespace mindspeed_ops
