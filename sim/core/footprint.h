// Which bytes an instruction touches, and what to call it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "sim/vector_instruction.h"

namespace mindspeed_sim {

constexpr uint32_t kRepeatBytes = kBlockBytes * kBlocksPerRepeat;

// `repeats` runs of `bytes`, each cut into blocks that start `blockStep` apart.
struct Footprint {
    LocalAddress address;
    int64_t repeats = 0;
    int64_t repeatStep = 0;
    int64_t bytes = 0;
    int64_t blockStep = kBlockBytes;

    bool Empty() const { return repeats <= 0 || bytes <= 0; }

    uint8_t* At(int64_t repeat, int64_t byte) const {
        return address.at + repeat * repeatStep + byte / kBlockBytes * blockStep + byte % kBlockBytes;
    }

    uint8_t* End() const {
        return std::max(At(repeats - 1, bytes - 1) + 1, At(repeats - 1, 0) + std::min<int64_t>(bytes, kBlockBytes));
    }

    // Calls visit(start, bytes) for each run of adjacent bytes in one repeat.
    template <typename Visit>
    void ForEachRun(int64_t repeat, Visit visit) const {
        if (blockStep == kBlockBytes) return visit(At(repeat, 0), bytes);
        for (int64_t byte = 0; byte < (blockStep == 0 ? 1 : bytes); byte += kBlockBytes) {
            visit(At(repeat, byte), std::min<int64_t>(kBlockBytes, bytes - byte));
        }
    }

    template <typename Visit>
    void ForEachRun(Visit visit) const {
        for (int64_t repeat = 0; repeat < (Empty() ? 0 : repeats); ++repeat) ForEachRun(repeat, visit);
    }
};

// A source that the instruction lacks is empty. So is Gather's src0, which depends on the offsets' values.
struct Footprints {
    Footprint dst;
    Footprint src0;
    Footprint src1;
    Footprint bits = {};
};

Footprints FootprintsOf(const VectorInstruction& instruction);

// In the unified buffer, where a copy covers whole blocks.
Footprint FootprintOf(const CopyInstruction& copy);

const char* NameOf(VectorOp op);

inline const char* NameOf(const CopyInstruction& copy) {
    return copy.pipe == Pipe::kMte2 ? "DataCopyPad in" : "DataCopyPad out";
}

}  // namespace mindspeed_sim
