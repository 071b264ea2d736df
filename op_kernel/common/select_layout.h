// What tiling must set aside for select.h.
#pragma once

#include "layout.h"

namespace mindspeed_ops {

// Select overwrites the last 8 KiB of the unified buffer.
constexpr uint32_t kSelectScratchFloats = 2048;
// Enough for AllocateBits, however large the tile.
constexpr uint32_t kMaxBitsFloats = 1024;

}  // namespace mindspeed_ops
