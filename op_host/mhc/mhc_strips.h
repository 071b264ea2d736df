// Tiles over one token's streams. The binding needs this too, for the kernels that it launches directly.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../../op_kernel/common/layout.h"
#include "../common/ceil_div.h"

namespace mindspeed_ops {

// Cuts the hidden size into nearly equal strips of at most `mostCols`.
inline TileShape StripOfStreams(int64_t streams, int64_t hidden, int64_t mostCols, uint32_t depth) {
    // 512 bytes of 16-bit elements, where copies run fastest.
    constexpr int64_t kStep = 256;
    const int64_t strips = CeilDiv(hidden, std::min<int64_t>(mostCols, kMaxTileCols) / kStep * kStep);
    const int64_t cols = std::min(hidden, CeilDiv(hidden, strips * kStep) * kStep);
    return {static_cast<uint32_t>(streams), static_cast<uint32_t>(cols),
            static_cast<uint32_t>(CeilDiv(cols, kPitchMultiple) * kPitchMultiple), depth};
}

}  // namespace mindspeed_ops
