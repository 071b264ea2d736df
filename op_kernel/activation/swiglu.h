// What the clipped SwiGLU's forward and backward share.
#pragma once

#include "../common/vector/activation.h"
#include "../common/vector/stream.h"
#include "swiglu_tiling.h"

namespace mindspeed_ops {

enum class Half { kGate, kUp };

__aicore__ __inline__ Matrix HalfOf(GM_ADDR gateUp, Half half, const SwigluTiling& plan) {
    Matrix matrix{gateUp, 2 * plan.cols, plan.type};
    if (half == Half::kUp) matrix.data += plan.cols * matrix.ElementBytes();
    return matrix;
}

__aicore__ __inline__ void ClampAndShift(const Floats& up, const SwigluTiling& plan, int32_t count) {
    AscendC::Mins(up, up, plan.limit, count);
    AscendC::Maxs(up, up, -plan.limit, count);
    AscendC::Adds(up, up, plan.upBias, count);
}

}  // namespace mindspeed_ops
