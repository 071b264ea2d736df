// Tiles for a kernel that takes rows of any length.
#pragma once

#include "slices.h"
#include "tiling.h"

namespace mindspeed_ops {

// As many cores as have a row, and enough work, each.
inline int64_t CoresForRows(const Platform& platform, int64_t rows, int64_t cols) {
    return NormSlices(rows, cols, platform.vectorCores);
}

// Whole rows if one fits, and otherwise a row cut into nearly equal strips.
inline TileShape TileForRows(const BufferPlan& plan, int64_t cols, int64_t maxRows) {
    TileShape tile = plan.Widest();
    if (cols <= tile.cols) return plan.Tallest(std::max<int64_t>(cols, 1), maxRows);
    // 512 bytes of 16-bit elements, where copies run fastest.
    constexpr int64_t kStep = 256;
    tile.pitch = tile.cols = static_cast<uint32_t>(CeilDiv(cols, CeilDiv(cols, tile.cols) * kStep) * kStep);
    return tile;
}

// Strips of nearly equal width, up to `most`. Each starts on a cache line of 16-bit elements.
inline int64_t StripWidth(int64_t cols, int64_t most) {
    constexpr int64_t step = kCacheLineBytes / 2;
    return cols <= most ? std::max<int64_t>(cols, 1) : CeilDiv(CeilDiv(cols, CeilDiv(cols, most)), step) * step;
}

}  // namespace mindspeed_ops
