// The room that vector/soft_cap.h takes in the unified buffer.
#pragma once

#include "layout.h"

namespace mindspeed_ops {

// SoftCap allocates this many tiles.
constexpr uint32_t kSoftCapTiles = 3;

}  // namespace mindspeed_ops
