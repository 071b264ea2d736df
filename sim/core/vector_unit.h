// The vector unit is compiled once for each instruction set, and one is chosen at run time.
#pragma once

#include "sim/instruction.h"

namespace mindspeed_sim {

using VectorUnit = void (*)(const VectorInstruction&);

namespace DEFAULT {
void Execute(const VectorInstruction& instruction);
}
namespace AVX2 {
void Execute(const VectorInstruction& instruction);
}
namespace AVX512 {
void Execute(const VectorInstruction& instruction);
}

// Follows PyTorch's choice, so ATEN_CPU_CAPABILITY governs both.
VectorUnit SelectVectorUnit();

}  // namespace mindspeed_sim
