// The host's division that rounds up. A kernel cannot call a host function, so the device has its own in tile.h.
#pragma once

#include <cstdint>

namespace mindspeed_ops {

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

}  // namespace mindspeed_ops
