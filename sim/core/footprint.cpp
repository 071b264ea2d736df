#include "footprint.h"

#include <iterator>

namespace mindspeed_sim {

Footprints FootprintsOf(const VectorInstruction& in) {
    const auto of = [&in](const VectorOperand& operand) {
        return Footprint{operand.address, in.repeats, operand.repeatStride * kBlockBytes,
                         (in.lanes * ElementBits(operand.type) + 7) / 8, operand.blockStride * kBlockBytes};
    };
    const auto bitsAt = [&in](const LocalAddress& address) {
        const int64_t lanes = ReusesBits(in) ? std::min(in.lanes, LanesPerRepeat(in)) : in.lanes;
        return Footprint{address, in.repeats, BitIndex(in, 1, 0) / 8, (lanes + 7) / 8};
    };
    const int64_t entryBytes = in.lanes * sizeof(SortEntry);
    if (IsReduction(in.op)) {
        const int64_t group = ReducedLanes(in), bytes = ResultBytes(in);
        const int64_t step = in.dst.repeatStride * LanesPerRepeat(in) / group * bytes;
        return {{in.dst.address, in.repeats, step, (in.lanes + group - 1) / group * bytes}, of(in.src0), {}};
    }
    const Footprint second = IsBinary(in.op) ? of(in.src1) : Footprint{};
    switch (in.op) {
        case VectorOp::kCompare:
        case VectorOp::kCompareScalar:
            return {bitsAt(in.dst.address), of(in.src0), second};
        case VectorOp::kSelect:
        case VectorOp::kSelectScalar:
            return {of(in.dst), of(in.src0), second, bitsAt(in.bits)};
        case VectorOp::kDuplicate:
        case VectorOp::kCreateVecIndex:
            return {of(in.dst), {}, {}};
        case VectorOp::kSort32:
            return {{in.dst.address, in.repeats, entryBytes, entryBytes}, of(in.src0), of(in.src1)};
        case VectorOp::kMrgSort:
            return {{in.dst.address, in.repeats, entryBytes, entryBytes}, {}, {}};
        case VectorOp::kGather:
            return {of(in.dst), {}, of(in.src1)};
        case VectorOp::kGatherb:
            return {of(in.dst), {}, {in.src1.address, 1, 0, in.repeats * kBlockBytes}};
        case VectorOp::kTransDataTo5HD:
            return {};
        case VectorOp::kBrcb: {
            const int64_t bytes = kBlocksPerRepeat * ElementBytes(in.src0.type);
            return {of(in.dst), {in.src0.address, in.repeats, bytes, bytes}, {}};
        }
        case VectorOp::kGatherMask:
            return {{in.dst.address, 1, 0, int64_t{in.immediate.integer} * ElementBytes(in.dst.type)},
                    of(in.src0),
                    {},
                    {in.bits, in.repeats, in.src1.repeatStride * kBlockBytes, in.mode == 0 ? (in.lanes + 7) / 8 : 0}};
        default:
            return {of(in.dst), of(in.src0), second};
    }
}

Footprint FootprintOf(const SortedList& list, const VectorInstruction& merge) {
    constexpr Field kBytes = sizeof(SortEntry);
    return {list.address, merge.repeats, merge.lanes * kBytes, list.length * kBytes};
}

Footprint FootprintOfListed(int64_t block, const VectorInstruction& in) {
    return {in.blocks[block], in.repeats, (block < kListedBlocks ? in.dst : in.src0).repeatStride * kBlockBytes,
            kBlockBytes};
}

Footprint FootprintOf(const CopyInstruction& copy) {
    const Field bytes = copy.leftPadding + copy.bytes + copy.rightPadding;
    return {copy.local, copy.bursts, copy.localPitch, (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes};
}

const char* NameOf(VectorOp op) {
    // clang-format off
    static constexpr const char* kNames[] = {
        "Add", "Sub", "Mul", "Div", "Max", "Min", "MulAddDst", "AddRelu", "And", "Or", "Compare", "Select", "Adds",
        "Muls", "Maxs", "Mins", "Axpy", "LeakyRelu", "ShiftLeft", "ShiftRight", "Compares", "Select", "Abs", "Exp",
        "Ln", "Sqrt", "Rsqrt", "Reciprocal", "Relu", "Not", "Cast", "Copy", "Duplicate", "WholeReduceSum",
        "WholeReduceMax", "WholeReduceMin", "BlockReduceSum", "BlockReduceMax", "BlockReduceMin", "PairReduceSum",
        "CreateVecIndex", "Gather", "DataCopy", "Brcb", "Sort32", "MrgSort", "GatherMask",
        "Gatherb", "GetCmpMask", "Transpose", "Transpose", "TransDataTo5HD"};
    // clang-format on
    static_assert(std::size(kNames) == static_cast<int>(VectorOp::kTransDataTo5HD) + 1);
    return kNames[static_cast<int>(op)];
}

}  // namespace mindspeed_sim
