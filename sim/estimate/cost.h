// What one instruction costs on its own.
#pragma once

#include "sim/launch.h"
#include "sim/vector_instruction.h"

namespace mindspeed_sim::estimate {

double VectorCycles(const VectorInstruction& instruction, const uint8_t* unifiedBuffer);

// The bytes of memory bandwidth that the copy takes up, which are more than it moves.
double CopyLoad(const CopyInstruction& copy, const Launch& launch);

}  // namespace mindspeed_sim::estimate
