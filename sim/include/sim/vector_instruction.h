// The vector unit's instructions.
#pragma once

#include "sim/instruction.h"

namespace mindspeed_sim {

// Strides count 32-byte blocks.
struct VectorOperand {
    LocalAddress address;
    Element type = Element::kFloat32;
    Field blockStride = 1;
    Field repeatStride = kBlocksPerRepeat;
};

enum class VectorOp : uint8_t {
    kAdd,
    kSub,
    kMul,
    kDiv,
    kMulAddDst,
    kAdds,
    kMuls,
    kExp,
    kSqrt,
    kRsqrt,
    kReciprocal,
    kDuplicate,
    kCast,
    kCopy,
    kBrcb,
    kWholeReduceSum,
    kGather,
};

constexpr bool IsBinary(VectorOp op) {
    return op <= VectorOp::kMulAddDst;
}

union Immediate {
    float real;
    int32_t integer;
};

// A counted instruction covers `lanes` adjacent elements. Any other covers the first `lanes` of each repeat.
struct VectorInstruction {
    VectorOp op;
    bool counted;
    Field lanes;
    Field repeats;
    VectorOperand dst;
    VectorOperand src0;
    VectorOperand src1;
    Immediate immediate;
    Site site;
};

MINDSPEED_SIM_API void Issue(const VectorInstruction& instruction);

}  // namespace mindspeed_sim
