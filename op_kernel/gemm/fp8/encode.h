// Rounds floats to e4m3, to the nearest and ties to even, with the instructions of an A2.
#pragma once

#include "../../common/fp8_layout.h"
#include "../../common/vector/matrix.h"

namespace mindspeed_ops {

// The values lie within 464 of zero. `scratch` has room for as many halves. The result lies over the values, and is
// each byte's value as an int8, in a half: only those can be cast to bytes.
__aicore__ __inline__ AscendC::LocalTensor<half> EncodeFp8(const Floats& values, const Floats& scratch, int32_t count) {
    const Floats other = values[kBankSkewFloats];
    const AscendC::LocalTensor<int16_t> bits = scratch.ReinterpretCast<int16_t>();
    const AscendC::LocalTensor<int16_t> addend = other.ReinterpretCast<int16_t>();
    // Rounding to odd keeps a trace of all the bits that it drops, so that the second rounding is as good as the only.
    AscendC::Muls(values, values, 1.0f / kFp8OverHalf, count);
    AscendC::Cast(scratch.ReinterpretCast<half>(), values, AscendC::RoundMode::CAST_ODD, count);
    // Doubling all bits but the sign leaves the e4m3 in the high byte, and what is to be rounded off in the low one.
    AscendC::Abs(other.ReinterpretCast<half>(), scratch.ReinterpretCast<half>(), count);
    AscendC::Add(bits, bits, addend, count);
    // Add just under a half, or a half if the high byte is odd. A signed shift would leave the sign on top.
    const AscendC::LocalTensor<uint16_t> isOdd = other.ReinterpretCast<uint16_t>();
    AscendC::ShiftLeft(isOdd, scratch.ReinterpretCast<uint16_t>(), uint16_t{7}, count);
    AscendC::ShiftRight(isOdd, isOdd, uint16_t{15}, count);
    AscendC::Add(bits, bits, addend, count);
    AscendC::Adds(bits, bits, int16_t{0x7F}, count);
    AscendC::ShiftRight(bits, bits, int16_t{8}, count);
    AscendC::Cast(other.ReinterpretCast<half>(), bits, AscendC::RoundMode::CAST_NONE, count);
    return other.ReinterpretCast<half>();
}

}  // namespace mindspeed_ops
