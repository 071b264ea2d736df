// Sigmoid, SiLU and softplus. The first two divide by 1 + exp(-z), since the chip's Reciprocal is imprecise.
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

// softplus(z) = max(z, 0) + ln(1 + exp(-|z|)). Adding to 1 would lose a small term, so the logarithm is taken as
// 2 * atanh(1 / (2 * exp(|z|) + 1)), and that as a minimax polynomial, which is within 2e-7 of it. Its variable s
// is scaled so that the highest power needs no factor.
__aicore__ __inline__ void Softplus(const Floats& z, const Floats (&scratch)[kSoftplusScratchTiles], int32_t count) {
    const Floats& s = scratch[0];
    const Floats& square = scratch[1];
    const Floats& series = scratch[2];
    AscendC::Abs(square, z, count);
    AscendC::Exp(square, square, count);
    AscendC::Adds(square, square, 0.5f, count);
    AscendC::Duplicate(s, 0.428556826f, count);
    AscendC::Div(s, s, square, count);
    AscendC::Mul(square, s, s, count);
    AscendC::Adds(series, square, 0.856835446f, count);
    AscendC::Mul(series, series, square, count);
    AscendC::Adds(series, series, 1.05885845f, count);
    AscendC::Mul(series, series, square, count);
    AscendC::Adds(series, series, 2.33341284f, count);
    AscendC::Maxs(z, z, 0.0f, count);
    AscendC::MulAddDst(z, series, s, count);
}

}  // namespace mindspeed_ops
