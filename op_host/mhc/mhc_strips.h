// Tiles over one token's streams. The binding needs this too, for the kernels that it launches directly.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../../op_kernel/common/layout.h"

namespace mindspeed_ops {

// Cuts the hidden size into nearly equal strips of at most `mostCols`.
inline TileShape StripOfStreams(int64_t streams, int64_t hidden, int64_t mostCols, uint32_t depth) {
    // 512 bytes of 16-bit elements, where copies run fastest.
    constexpr int64_t kStep = 256;
    const auto over = [](int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; };
    const int64_t strips = over(hidden, std::min<int64_t>(mostCols, kMaxTileCols) / kStep * kStep);
    const int64_t cols = std::min(hidden, over(hidden, strips * kStep) * kStep);
    return {static_cast<uint32_t>(streams), static_cast<uint32_t>(cols),
            static_cast<uint32_t>(over(cols, kPitchMultiple) * kPitchMultiple), depth};
}

}  // namespace mindspeed_ops
