// Tiling for the kernels that weight rows by the router's choices.
#pragma once

#include "../../op_kernel/moe/experts/tiling.h"
#include "../common/tiling.h"

namespace mindspeed_ops {

// RouteWeights: its stream, its values and their blocks.
constexpr int64_t kRouteFloats = kRouteWindow * (2 + kBlockFloats);

// Strips of nearly equal width, up to `most`. Each starts on 512 bytes of 16-bit elements, where copies run fastest.
inline int64_t StripWidth(int64_t cols, int64_t most) {
    constexpr int64_t step = 256;
    return cols <= most ? std::max<int64_t>(cols, 1) : CeilDiv(CeilDiv(cols, CeilDiv(cols, most)), step) * step;
}

// For a sum of rows for each token. With fewer tokens than cores, narrower strips give the others work.
inline int64_t StripForTokens(const Platform& platform, int64_t tokens, int64_t cols) {
    constexpr int64_t kMaxStrip = 4096, kMinStrip = 1024;
    const int64_t share = cols * tokens / platform.vectorCores / kMinStrip * kMinStrip;
    return StripWidth(cols, std::clamp(share, kMinStrip, kMaxStrip));
}

}  // namespace mindspeed_ops
