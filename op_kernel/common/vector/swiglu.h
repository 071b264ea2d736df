// The clipped SwiGLU on tiles of floats. With g = min(gate, limit), u = clamp(up, -limit, limit) + up_bias,
// s = sigmoid(alpha * g) and t = dy * s:
//
//   y     = u * g * s
//   dgate = t * u * (1 + alpha * (g - g * s))    where gate <= limit, and zero elsewhere
//   dup   = t * g                                where |up| <= limit, and zero elsewhere
#pragma once

#include "../swiglu_constants.h"
#include "activation.h"
#include "select.h"

namespace mindspeed_ops {

class Swiglu {
public:
    __aicore__ __inline__ explicit Swiglu(const SwigluConstants& constants)
        : constants_(constants), clips_(constants.limit <= kLargestFloat) {}

    // The forward has two steps, so that one tile can be the scratch of the first and the `up` of the second.
    __aicore__ __inline__ void ActivateGate(const Floats& gate, const Floats& scratch, int32_t count) const {
        if (clips_) AscendC::Mins(gate, gate, constants_.limit, count);
        TimesSigmoid(gate, gate, scratch, count, constants_.alpha);
    }

    __aicore__ __inline__ void TimesUp(const Floats& activated, const Floats& up, int32_t count) const {
        ClampAndShift(up, count);
        AscendC::Mul(activated, activated, up, count);
    }

protected:
    __aicore__ __inline__ void ClampAndShift(const Floats& up, int32_t count) const {
        if (clips_) AscendC::Mins(up, up, constants_.limit, count);
        if (clips_) AscendC::Maxs(up, up, -constants_.limit, count);
        if (constants_.upBias != 0) AscendC::Adds(up, up, constants_.upBias, count);
    }

    const SwigluConstants constants_;
    const bool clips_;

private:
    static constexpr float kLargestFloat = 3.40282346e38f;
};

// It uses Select.
class SwigluGradient : Swiglu {
public:
    __aicore__ __inline__ SwigluGradient(AscendC::TPipe& pipe, const SwigluConstants& constants, uint32_t tileFloats)
        : Swiglu(constants), gateInside_(AllocateBits(pipe, tileFloats)), upInside_(AllocateBits(pipe, tileFloats)) {}

    // Turns `up` into dgate, and `dy` into dup. With `timesDy`, it also turns `gate` into y * dy.
    __aicore__ __inline__ void Apply(const Floats& gate, const Floats& up, const Floats& dy, const Floats& scratch,
                                     int32_t count, bool timesDy = false) const {
        if (clips_) {
            Where(gateInside_, gate, AscendC::CMPMODE::LE, constants_.limit, count);
            AscendC::Mins(gate, gate, constants_.limit, count);
            AscendC::Abs(scratch, up, count);
            Where(upInside_, scratch, AscendC::CMPMODE::LE, constants_.limit, count);
        }
        ClampAndShift(up, count);
        TimesSigmoid(dy, gate, scratch, count, constants_.alpha);
        ToSiluExcess(scratch, gate, count);
        AscendC::Mul(up, up, dy, count);
        AscendC::Mul(dy, dy, gate, count);
        if (timesDy) AscendC::Mul(gate, gate, up, count);
        AscendC::Mul(scratch, scratch, up, count);
        AscendC::Axpy(up, scratch, constants_.alpha, count);
        if (clips_) {
            KeepOr(dy, upInside_, 0.0f, count);
            KeepOr(up, gateInside_, 0.0f, count);
        }
    }

private:
    const Bits gateInside_, upInside_;
};

}  // namespace mindspeed_ops
