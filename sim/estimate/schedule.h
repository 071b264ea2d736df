// Plays each core's instructions on its pipes, obeying its syncs, with all cores sharing the memory's bandwidth.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "memory.h"
#include "sim/instruction.h"

namespace mindspeed_sim::estimate {

struct Step {
    // kDrain stalls the scalar unit until the pipes in `mark`, a bit for each, are idle.
    enum class Kind : uint8_t {
        kWork,
        kCopy,
        kSetFlag,
        kWaitFlag,
        kBarrier,
        kDrain,
        kSetAcross,
        kWaitAcross,
        kPost,
        kTake
    } kind;
    Pipe pipe;
    // For a flag or a mailbox, its number. For a copy, which of the transfers it is.
    uint32_t mark;
    float ns;
    const char* name;
};

using Program = std::vector<Step>;

struct Recording {
    // By block, and in a mixed launch then by member.
    std::vector<Program> cores;
    bool mixed;
    std::vector<Transfer> transfers;
    int64_t memoryBytes;
};

// A vector core's pipes, and then a cube core's.
constexpr int kTracks = 2 * kPipes;

constexpr int TrackOf(Pipe pipe, bool onCube) {
    return static_cast<int>(pipe) + (onCube ? kPipes : 0);
}

struct Span {
    const char* name;
    int track;
    double startNs;
    double endNs;
};

struct Schedule {
    double endNs = 0;
    int64_t missedBytes = 0;
    // On the core where each pipe is busiest.
    std::array<double, kTracks> busyNs = {};
    // The instructions of the first vector core and the first cube, or the first of them in a long launch.
    std::vector<Span> timeline;
};

Schedule Play(const Recording& recording, double cycleNs, int64_t cacheBytes);

}  // namespace mindspeed_sim::estimate
