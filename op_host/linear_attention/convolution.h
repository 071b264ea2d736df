#pragma once

#include "../../op_kernel/linear_attention/convolution/tiling.h"

namespace mindspeed_ops {

inline bool ConvFits(int64_t taps, int64_t channels) {
    return taps >= 1 && taps <= kMaxTaps && channels <= kMaxConvChannels;
}

}  // namespace mindspeed_ops
