// The tanh form of GELU is g * sigmoid(z), with z = g * (kGeluLinear + kGeluCubic * g^2). The chip has no tanh.
#pragma once

#include "../common/vector/stream.h"
#include "geglu_tiling.h"

namespace mindspeed_ops {

// These are sqrt(8 / pi), and that times 0.044715.
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.0713548163f;

// denominator = 1 + exp(-z). Where that overflows, dividing by it gives the zero that is right.
__aicore__ __inline__ void GeluDenominator(const Floats& denominator, const Floats& g, int32_t count) {
    AscendC::Mul(denominator, g, g, count);
    AscendC::Muls(denominator, denominator, -kGeluCubic, count);
    AscendC::Adds(denominator, denominator, -kGeluLinear, count);
    AscendC::Mul(denominator, denominator, g, count);
    AscendC::Exp(denominator, denominator, count);
    AscendC::Adds(denominator, denominator, 1.0f, count);
}

}  // namespace mindspeed_ops
