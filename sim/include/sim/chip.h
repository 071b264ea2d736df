// The chip that sim/ stands in for.
#pragma once

#include <cstdint>

#include "sim/api.h"

namespace mindspeed_sim {

constexpr uint32_t kUnifiedBufferBytes = 192 * 1024;
// CANN keeps the start of every workspace, and the last bytes of the unified buffer, for itself.
constexpr uint32_t kSystemWorkspaceBytes = 16 * 1024 * 1024;
constexpr uint32_t kReservedBufferBytes = 256;

struct Chip {
    uint32_t cubeCores;
    uint32_t vectorCores;
    uint32_t megahertz;
};

// The core counts never follow the host's thread count, so neither do the results.
MINDSPEED_SIM_API Chip CurrentChip();

}  // namespace mindspeed_sim
