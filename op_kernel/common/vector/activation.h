// Sigmoid and SiLU, written as divisions by 1 + exp(-z): the chip's Reciprocal is imprecise.
#pragma once

#include "tile.h"

namespace mindspeed_ops {

// data *= sigmoid(slope * z). `denominator` is left holding 1 + exp(-slope * z). data may be z, which gives silu(z).
__aicore__ __inline__ void TimesSigmoid(const Floats& data, const Floats& z, const Floats& denominator, int32_t count,
                                        float slope = 1.0f) {
    AscendC::Muls(denominator, z, -slope, count);
    AscendC::Exp(denominator, denominator, count);
    AscendC::Adds(denominator, denominator, 1.0f, count);
    AscendC::Div(data, data, denominator, count);
}

// Turns TimesSigmoid's denominator into z - silu(z). silu'(z) is sigmoid(z) times one more than that.
__aicore__ __inline__ void ToSiluExcess(const Floats& denominator, const Floats& z, int32_t count) {
    AscendC::Div(denominator, z, denominator, count);
    AscendC::Sub(denominator, z, denominator, count);
}

}  // namespace mindspeed_ops
