// Instructions whose lanes depend on the mask register.
#pragma once

#include "sim/launch.h"
#include "sim/vector_instruction.h"

namespace mindspeed_sim {

// Calls `run` with instructions that say their lanes themselves, and together do what this one does under `mask`.
void ApplyMask(VectorInstruction instruction, MaskRegister& mask, void (*run)(const VectorInstruction&));

}  // namespace mindspeed_sim
