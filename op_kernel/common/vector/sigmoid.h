#pragma once

#include "tile.h"

namespace mindspeed_ops {

// data = top * sigmoid(slope * data).
__aicore__ __inline__ void ScaledSigmoid(const Floats& data, const Floats& scratch, int32_t count, float top,
                                         float slope) {
    AscendC::Muls(scratch, data, -slope, count);
    AscendC::Exp(scratch, scratch, count);
    AscendC::Adds(scratch, scratch, 1.0f, count);
    AscendC::Duplicate(data, top, count);
    AscendC::Div(data, data, scratch, count);
}

// data *= sigmoid'(slope * z), as e / (1 + e)^2 with e = exp(-slope * |z|), which neither cancels nor overflows.
__aicore__ __inline__ void TimesSigmoidSlope(const Floats& data, const Floats& z, const Floats& e,
                                             const Floats& denominator, int32_t count, float slope) {
    AscendC::Abs(e, z, count);
    AscendC::Muls(e, e, -slope, count);
    AscendC::Exp(e, e, count);
    AscendC::Adds(denominator, e, 1.0f, count);
    AscendC::Mul(denominator, denominator, denominator, count);
    AscendC::Div(e, e, denominator, count);
    AscendC::Mul(data, data, e, count);
}

}  // namespace mindspeed_ops
