#pragma once

#define MINDSPEED_SIM_API __attribute__((visibility("default")))

// For what builds an instruction. Out of line, its fields would be stored one by one and read back in pairs, and a CPU
// stalls on that for as long as a short instruction takes.
#define MINDSPEED_SIM_INLINE [[gnu::always_inline]] inline
