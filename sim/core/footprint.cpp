#include "footprint.h"

namespace mindspeed_sim {

Footprints FootprintsOf(const VectorInstruction& in) {
    const auto of = [&in](const VectorOperand& operand) {
        return Footprint{operand.address, in.repeats, operand.repeatStride * kBlockBytes,
                         in.lanes * ElementBytes(operand.type), operand.blockStride * kBlockBytes};
    };
    const auto bitsAt = [&in](const LocalAddress& address) {
        return Footprint{address, in.repeats, kRepeatBytes / sizeof(float) / 8, (in.lanes + 7) / 8};
    };
    const auto entriesOf = [&in](const VectorOperand& operand) {
        return Footprint{operand.address, in.repeats, operand.repeatStride * kBlockBytes,
                         in.lanes * Field{sizeof(SortEntry)}};
    };
    const Footprint second = IsBinary(in.op) ? of(in.src1) : Footprint{};
    switch (in.op) {
        case VectorOp::kCompare:
        case VectorOp::kCompareScalar:
            return {bitsAt(in.dst.address), of(in.src0), second};
        case VectorOp::kSelect:
        case VectorOp::kSelectScalar:
            return {of(in.dst), of(in.src0), second, bitsAt(in.bits)};
        case VectorOp::kDuplicate:
            return {of(in.dst), {}, {}};
        case VectorOp::kSort32:
            return {entriesOf(in.dst), of(in.src0), of(in.src1)};
        case VectorOp::kMrgSort:
            return {entriesOf(in.dst), entriesOf(in.src0), {}};
        case VectorOp::kGather:
            return {of(in.dst), {}, of(in.src1)};
        case VectorOp::kBrcb:
            return {of(in.dst), {in.src0.address, in.repeats, kBlockBytes, kBlockBytes}, {}};
        case VectorOp::kWholeReduceSum:
        case VectorOp::kWholeReduceMax: {
            constexpr int64_t bytes = sizeof(float);
            return {
                {in.dst.address, in.repeats, in.dst.repeatStride * bytes, in.lanes > 0 ? bytes : 0}, of(in.src0), {}};
        }
        default:
            return {of(in.dst), of(in.src0), second};
    }
}

Footprint FootprintOf(const CopyInstruction& copy) {
    return {copy.local, copy.bursts, copy.localPitch, (copy.bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes};
}

const char* NameOf(VectorOp op) {
    constexpr const char* kNames[] = {"Add",
                                      "Sub",
                                      "Mul",
                                      "Div",
                                      "Max",
                                      "Min",
                                      "MulAddDst",
                                      "Compare",
                                      "Select",
                                      "Adds",
                                      "Muls",
                                      "Maxs",
                                      "Mins",
                                      "Axpy",
                                      "Compares",
                                      "Select",
                                      "Abs",
                                      "Exp",
                                      "Ln",
                                      "Sqrt",
                                      "Rsqrt",
                                      "Reciprocal",
                                      "Cast",
                                      "DataCopy",
                                      "Duplicate",
                                      "Brcb",
                                      "WholeReduceSum",
                                      "WholeReduceMax",
                                      "Sort32",
                                      "MrgSort",
                                      "Gather"};
    static_assert(sizeof(kNames) / sizeof(*kNames) == static_cast<int>(VectorOp::kGather) + 1);
    return kNames[static_cast<int>(op)];
}

}  // namespace mindspeed_sim
