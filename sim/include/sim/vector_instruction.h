// The vector unit's instructions.
#pragma once

#include "sim/instruction.h"

namespace AscendC {

enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };
enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class SELMODE : uint8_t { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };
enum class ReduceOrder : uint8_t { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };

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
    kAddRelu,
    kAnd,
    kOr,
    kCompare,
    kSelect,
    // A tensor and a scalar.
    kAdds,
    kMuls,
    kMaxs,
    kMins,
    kAxpy,
    kLeakyRelu,
    kShiftLeft,
    kShiftRight,
    kCompareScalar,
    kSelectScalar,
    // One tensor.
    kAbs,
    kExp,
    kLn,
    kSqrt,
    kRsqrt,
    kReciprocal,
    kRelu,
    kNot,
    kCast,
    kCopy,
    // Not lane by lane.
    kDuplicate,
    kWholeReduceSum,
    kWholeReduceMax,
    kWholeReduceMin,
    kBlockReduceSum,
    kBlockReduceMax,
    kBlockReduceMin,
    kPairReduceSum,
    kCreateVecIndex,
    kGather,
    // With no use for the mask register.
    kDataCopy,
    kBrcb,
    kSort32,
    kMrgSort,
    kGatherMask,
    kGatherb,
    kGetCmpMask,
    kTranspose,
    kTransposeImage,
    kTransDataTo5HD,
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
    return op >= VectorOp::kWholeReduceSum && op <= VectorOp::kPairReduceSum;
}

constexpr bool IsSum(VectorOp op) {
    return op == VectorOp::kWholeReduceSum || op == VectorOp::kBlockReduceSum || op == VectorOp::kPairReduceSum;
}

constexpr bool TakesMask(VectorOp op) {
    return op < VectorOp::kDataCopy;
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

struct SortedList {
    LocalAddress address;
    Field length;
};

inline bool AreAlikeAndAdjacent(const SortedList* lists) {
    for (int64_t i = 1; i < kMergedLists; ++i) {
        const int64_t gap = lists[i].address.at - lists[i - 1].address.at;
        if (lists[i].length != lists[0].length || gap != lists[0].length * Field{sizeof(SortEntry)}) return false;
    }
    return true;
}

// How many sources TransDataTo5HD has, and how many destinations.
constexpr int64_t kListedBlocks = 16;

// In place of an instruction's lanes: those that the mask register holds.
constexpr Field kLanesOfRegister = INT64_MIN;

// A half's scalar is widened, except for Duplicate. GatherMask's is how many lanes it keeps, and an image's how
// many rows its source has.
union Immediate {
    float real;
    int32_t integer;
};

// A counted instruction covers `lanes` adjacent elements. Any other covers the first `lanes` of each repeat.
struct VectorInstruction {
    // Without a constructor, compilers first clear all of it with a slow string instruction.
    MINDSPEED_SIM_INLINE VectorInstruction(VectorOp op, bool counted, Field lanes, Field repeats, VectorOperand dst,
                                           VectorOperand src0, VectorOperand src1, Immediate immediate, Site site,
                                           uint8_t mode = 0, LocalAddress bits = {})
        : op(op),
          counted(counted),
          lanes(lanes),
          repeats(repeats),
          dst(dst),
          src0(src0),
          src1(src1),
          immediate(immediate),
          site(site),
          mode(mode),
          bits(bits) {}

    VectorOp op;
    bool counted;
    Field lanes;
    Field repeats;
    VectorOperand dst;
    VectorOperand src0;
    VectorOperand src1;
    Immediate immediate;
    Site site;
    // The call's RoundMode, CMPMODE, SELMODE or ReduceOrder, or GatherMask's built-in pattern.
    uint8_t mode;
    // Of Select or GatherMask. Like a comparison's dst, they have one bit for each lane of each repeat, the lowest
    // first.
    LocalAddress bits;
    // MrgSort's four sources.
    const SortedList* lists = nullptr;
    // TransDataTo5HD's destinations, and then its sources.
    const LocalAddress* blocks = nullptr;
    // Whether the chip runs this as more repeats of the instruction before it.
    bool continues = false;
};

MINDSPEED_SIM_API void Issue(const VectorInstruction& instruction);

}  // namespace mindspeed_sim
