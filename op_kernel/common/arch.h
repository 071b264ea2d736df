// What tiling must know of sort.h.
#pragma once

#include "layout.h"

namespace mindspeed_ops {

// Sort32 sorts runs of this many scores, and at most this many runs at once.
constexpr uint32_t kSortLength = 32;
constexpr uint32_t kMaxSortRuns = 255;

}  // namespace mindspeed_ops
