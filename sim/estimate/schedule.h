// Plays each core's instructions on its pipes, obeying its syncs, with all cores sharing the memory's bandwidth.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "sim/instruction.h"

namespace mindspeed_sim::estimate {

constexpr int kPipes = 4;

struct Step {
    // kDrain stalls the scalar unit until the pipes in `mark`, a bit for each, are idle.
    enum class Kind : uint8_t { kWork, kCopy, kSetFlag, kWaitFlag, kBarrier, kDrain } kind;
    Pipe pipe;
    // For a flag, its number.
    uint8_t mark;
    // Nanoseconds, or for a copy its bytes of load.
    float cost;
    const char* name;
};

using Program = std::vector<Step>;

struct Span {
    const char* name;
    Pipe pipe;
    double startNs;
    double endNs;
};

struct Schedule {
    double endNs = 0;
    // On the core where each pipe is busiest.
    std::array<double, kPipes> busyNs = {};
    // The first core's instructions, or the first of them in a long launch.
    std::vector<Span> timeline;
};

Schedule Play(const std::vector<Program>& cores, double cycleNs);

}  // namespace mindspeed_sim::estimate
