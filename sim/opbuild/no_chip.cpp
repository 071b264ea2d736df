// For programs that link op_host/ only to read its OpDefs, and never run its tiling.
#include "sim/chip.h"

mindspeed_sim::Chip mindspeed_sim::CurrentChip() {
    return {};
}
