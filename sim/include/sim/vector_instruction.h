// The vector unit's instructions.
#pragma once

#include "sim/instruction.h"

namespace AscendC {

enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC };
enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };

}  // namespace AscendC

namespace mindspeed_sim {

// Strides count 32-byte blocks.
struct VectorOperand {
    LocalAddress address;
    Element type = Element::kFloat32;
    Field blockStride = 1;
    Field repeatStride = kBlocksPerRepeat;
};

enum class VectorOp : uint8_t {
    // Two tensors.
    kAdd,
    kSub,
    kMul,
    kDiv,
    kMax,
    kMin,
    kMulAddDst,
    kCompare,
    kSelect,
    // A tensor and a scalar.
    kAdds,
    kMuls,
    kMaxs,
    kMins,
    kAxpy,
    kCompareScalar,
    kSelectScalar,
    // One tensor.
    kAbs,
    kExp,
    kLn,
    kSqrt,
    kRsqrt,
    kReciprocal,
    kCast,
    kCopy,
    // Not lane by lane.
    kDuplicate,
    kBrcb,
    kWholeReduceSum,
    kWholeReduceMax,
    kSort32,
    kMrgSort,
    kGather,
};

constexpr bool IsBinary(VectorOp op) {
    return op <= VectorOp::kSelect;
}

constexpr bool IsCompare(VectorOp op) {
    return op == VectorOp::kCompare || op == VectorOp::kCompareScalar;
}

constexpr bool IsSelect(VectorOp op) {
    return op == VectorOp::kSelect || op == VectorOp::kSelectScalar;
}

constexpr bool IsReduction(VectorOp op) {
    return op == VectorOp::kWholeReduceSum || op == VectorOp::kWholeReduceMax;
}

constexpr bool IsSort(VectorOp op) {
    return op == VectorOp::kSort32 || op == VectorOp::kMrgSort;
}

constexpr bool ReadsDestination(VectorOp op) {
    return op == VectorOp::kMulAddDst || op == VectorOp::kAxpy;
}

// Select works in the last bytes of the unified buffer, so a kernel that calls it must leave them unallocated.
constexpr uint32_t kSelectScratchBytes = 8 * 1024;

// What the sorts write, and what MrgSort reads. Their `lanes` count the entries of one repeat.
struct SortEntry {
    float score;
    uint32_t index;
};

constexpr int64_t kMergedLists = 4;
// The chip merges far longer lists than sim/ does.
constexpr int64_t kMaxSortEntries = 32 * kMergedLists;

union Immediate {
    float real;
    int32_t integer;
};

// A counted instruction covers `lanes` adjacent elements. Any other covers the first `lanes` of each repeat.
struct VectorInstruction {
    VectorOp op;
    bool counted;
    Field lanes;
    Field repeats;
    VectorOperand dst;
    VectorOperand src0;
    VectorOperand src1;
    Immediate immediate;
    Site site;
    // Cast's RoundMode, or a comparison's CMPMODE.
    uint8_t mode = 0;
    // Select's bits. Like a comparison's dst, they have one bit for each lane of each repeat, the lowest first.
    LocalAddress bits = {};
};

MINDSPEED_SIM_API void Issue(const VectorInstruction& instruction);

}  // namespace mindspeed_sim
