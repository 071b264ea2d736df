// cap(x) = bound * tanh(x / bound), and its slope.
#pragma once

#include "select.h"

namespace mindspeed_ops {

// With w = -2 * x / bound, the tanh is (1 - exp(w)) / (1 + exp(w)). That cancels near zero, where its series takes
// over.
class SoftCap {
public:
    __aicore__ __inline__ SoftCap(AscendC::TPipe& pipe, const TileShape& shape)
        : power_(AllocateInStep(pipe, shape)),
          sum_(AllocateInStep(pipe, shape)),
          scratch_(AllocateInStep(pipe, shape)),
          isSmall_(AllocateBits(pipe, shape.rows * shape.pitch)) {}

    // This changes x in place.
    __aicore__ __inline__ void Apply(const Floats& x, float bound, int32_t count) const {
        const Floats &w = power_, &square = sum_, &ratio = scratch_;
        AscendC::Muls(w, x, -2.0f / bound, count);
        // The tanh has long been -1 here, and the slope's square stays finite.
        AscendC::Mins(w, w, 40.0f, count);

        // x * (1 - w^2 / 12). At the switch, it and the quotient are both about 1e-6 off.
        AscendC::Mul(square, w, w, count);
        Where(isSmall_, square, AscendC::CMPMODE::LT, 0.01f, count);
        AscendC::Mul(square, square, x, count);
        AscendC::Axpy(x, square, -1.0f / 12, count);

        AscendC::Exp(power_, w, count);
        AscendC::Adds(sum_, power_, 1.0f, count);
        AscendC::Adds(ratio, power_, -1.0f, count);
        AscendC::Div(ratio, ratio, sum_, count);
        AscendC::Muls(ratio, ratio, -bound, count);
        AscendC::Select(x, isSmall_, x, ratio, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
    }

    // Once, after Apply. It is 4 * exp(w) / (1 + exp(w))^2, since 1 - tanh^2 would cancel near the bound.
    __aicore__ __inline__ const Floats& Slope(int32_t count) const {
        AscendC::Mul(sum_, sum_, sum_, count);
        AscendC::Div(power_, power_, sum_, count);
        AscendC::Muls(power_, power_, 4.0f, count);
        return power_;
    }

    // The caller's, until the next Apply.
    __aicore__ __inline__ const Floats& Scratch() const { return scratch_; }

private:
    // Most instructions here have one source, and meet no bank conflict if it starts in the same half as their result.
    __aicore__ __inline__ static Floats AllocateInStep(AscendC::TPipe& pipe, const TileShape& shape) {
        return AllocateFloats(pipe, shape.rows * shape.pitch + 2 * kBankSkewFloats);
    }

    // exp(w), and one more than that.
    const Floats power_, sum_;
    const Floats scratch_;
    const Bits isSmall_;
};

}  // namespace mindspeed_ops
