#pragma once

#include "tile.h"
#include "../../linear_attention/gates/tiling.h"

namespace mindspeed_ops {

// softplus(z) = max(z, 0) + ln(1 + exp(-|z|)). Adding to 1 would lose a small term, so the logarithm is taken as
// 2 * atanh(1 / (2 * exp(|z|) + 1)), and that as a minimax polynomial, which is within 2e-7 of it. Its variable s
// is scaled so that the highest power needs no factor.
__aicore__ __inline__ void Softplus(const Floats& z, const Floats (&scratch)[kGateScratchTiles], int32_t count) {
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
