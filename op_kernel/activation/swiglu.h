// What the clipped SwiGLU's forward and backward share: where gate and up lie, and so their gradients.
#pragma once

#include "../common/vector/stream.h"
#include "../common/vector/swiglu.h"
#include "swiglu_tiling.h"

namespace mindspeed_ops {

__aicore__ __inline__ Matrix GateOf(GM_ADDR gate, const SwigluTiling& plan) {
    return {gate, plan.isUpApart ? plan.cols : 2 * plan.cols, plan.type};
}

__aicore__ __inline__ Matrix UpOf(GM_ADDR gate, GM_ADDR up, const SwigluTiling& plan) {
    return plan.isUpApart ? GateOf(up, plan) : GateOf(gate, plan).From(0, plan.cols);
}

}  // namespace mindspeed_ops
