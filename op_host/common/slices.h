// How many cores share a call's rows. The binding needs this too: it allocates a row of partial gradients for each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "ceil_div.h"

namespace mindspeed_ops {

// A core's start-up is not worth less work than this.
constexpr int64_t kMinSliceElements = 2048;

inline int64_t NormSlices(int64_t rows, int64_t cols, int64_t cores) {
    return std::max<int64_t>(1, std::min({rows * cols / kMinSliceElements, rows, cores}));
}

// 512 bytes of 16-bit elements: the shortest burst that copies at full rate.
constexpr int64_t kConvStripChannels = 256;
// A slice reads a few tokens of its neighbours, and writes a row of partial gradients for each tap.
constexpr int64_t kMinConvSliceTokens = 32;

// The fewest slices that, times the strips, divide evenly among the cores.
inline int64_t ConvSlices(int64_t tokens, int64_t channels, int64_t cores) {
    const int64_t strips = CeilDiv(channels, kConvStripChannels);
    return std::clamp<int64_t>(tokens / kMinConvSliceTokens, 1, cores / std::gcd(cores, strips));
}

}  // namespace mindspeed_ops
