// Single elements of any type, for the instructions that are too rare to need SIMD.
#pragma once

#include "sim/launch.h"
#include "sim/vector_instruction.h"

namespace mindspeed_sim {

// Where a lane starts, in bits from its operand's address.
inline int64_t BitOf(const VectorOperand& operand, int64_t repeat, int64_t lane) {
    constexpr int64_t kBlockBits = 8 * kBlockBytes;
    const int64_t bit = lane * ElementBits(operand.type);
    return (repeat * operand.repeatStride + bit / kBlockBits * operand.blockStride) * kBlockBits + bit % kBlockBits;
}

void CastEachLane(const VectorInstruction& instruction);
void ReduceEachLane(const VectorInstruction& instruction);
void JoinEachLane(Atomic atomic, uint8_t* dst, uint8_t* src, int64_t lanes);

}  // namespace mindspeed_sim
