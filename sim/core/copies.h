// The copies that do more than move bytes.
#pragma once

#include "sim/launch.h"

namespace mindspeed_sim {

void CopyWithPadding(const CopyInstruction& copy, const Core& core);
void CopyAtomically(const CopyInstruction& copy, Atomic atomic);

}  // namespace mindspeed_sim
