// The rules that one instruction can break on its own: field widths, alignment, bounds, overlap and precision.
#pragma once

#include "access.h"

namespace mindspeed_sim {

// Returns the footprints, with the part of Gather's source that its offsets reach.
Footprints CheckRules(const VectorInstruction& instruction, const Access& access);
Footprint CheckRules(const SortedList& list, const VectorInstruction& merge, const Access& access);
void CheckListedBlocks(const VectorInstruction& transpose, const Access& access);
void CheckRules(const CopyInstruction& copy, const Access& access);
void CheckPlacement(const Footprint& footprint, const char* operand, uint32_t alignment, const Access& access);

}  // namespace mindspeed_sim
