// Which bytes an instruction touches, and what to call it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "sim/vector_instruction.h"

namespace mindspeed_sim {

constexpr int64_t kMaxRepeats = 255;

constexpr bool ReadsSource(VectorOp op) {
    return op != VectorOp::kDuplicate && op != VectorOp::kCreateVecIndex;
}

inline int64_t LanesPerRepeat(const VectorInstruction& in) {
    return 8 * kRepeatBytes / std::max(ElementBits(in.dst.type), ReadsSource(in.op) ? ElementBits(in.src0.type) : 0);
}

// How many lanes a reduction joins into each result.
inline int64_t ReducedLanes(const VectorInstruction& in) {
    if (in.op == VectorOp::kPairReduceSum) return 2;
    return LanesPerRepeat(in) / (in.op >= VectorOp::kBlockReduceSum ? kBlocksPerRepeat : 1);
}

// The size of one of those results, with its index.
inline int64_t ResultBytes(const VectorInstruction& in) {
    const AscendC::ReduceOrder order{in.mode};
    if (order == AscendC::ReduceOrder::ORDER_ONLY_INDEX) return sizeof(uint32_t);
    return ElementBytes(in.dst.type) * (order == AscendC::ReduceOrder::ORDER_ONLY_VALUE ? 1 : 2);
}

inline bool ReusesBits(const VectorInstruction& in) {
    return in.op == VectorOp::kSelect && AscendC::SELMODE{in.mode} == AscendC::SELMODE::VSEL_CMPMASK_SPR;
}

// Which bit a comparison writes for a lane, or Select reads.
inline int64_t BitIndex(const VectorInstruction& in, int64_t repeat, int64_t lane) {
    return ReusesBits(in) ? lane % LanesPerRepeat(in) : repeat * LanesPerRepeat(in) + lane;
}

// The lanes that GatherMask's built-in pattern keeps.
struct Pattern {
    int64_t first;
    int64_t step;
};

inline Pattern PatternOf(const VectorInstruction& in) {
    return in.mode == 7 ? Pattern{0, 1} : in.mode < 3 ? Pattern{in.mode - 1, 2} : Pattern{in.mode - 3, 4};
}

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

    // The same bytes, in one repeat if they all lie together.
    Footprint Joined() const {
        if (repeats <= 1 || blockStep != kBlockBytes || repeatStep > bytes) return *this;
        return {address, 1, 0, (repeats - 1) * repeatStep + bytes};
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

// A source that the instruction lacks is empty. So are Gather's src0, which depends on the offsets' values, and
// the lists of MrgSort and TransDataTo5HD.
struct Footprints {
    Footprint dst;
    Footprint src0;
    Footprint src1;
    Footprint bits = {};
};

Footprints FootprintsOf(const VectorInstruction& instruction);
Footprint FootprintOf(const SortedList& list, const VectorInstruction& merge);
Footprint FootprintOfListed(int64_t block, const VectorInstruction& transpose);

// In the unified buffer, where a copy covers whole blocks.
Footprint FootprintOf(const CopyInstruction& copy);

const char* NameOf(VectorOp op);

inline const char* NameOf(const CopyInstruction& copy) {
    if (copy.wholeBlocks) return copy.pipe == Pipe::kMte2 ? "DataCopy in" : "DataCopy out";
    return copy.pipe == Pipe::kMte2 ? "DataCopyPad in" : "DataCopyPad out";
}

}  // namespace mindspeed_sim
