// Comparisons write one bit for each lane, and Select reads them.
//
// A comparison covers whole repeats: its count is a multiple of their lanes, and its mask is full. Its bits lie one
// after the other whatever dst's strides say. Every comparison with NaN is false, NE too. Select needs
// kSelectScratchBytes left free.
#pragma once

#include "ascendc/vector/operands.h"

namespace mindspeed_sim {

template <typename T>
void IssueCompare(VectorInstruction&& compare, AscendC::CMPMODE mode) {
    RequireType<T, float, half, int32_t>();
    if (std::is_same_v<T, int32_t> && mode != AscendC::CMPMODE::EQ)
        Fault("Compare: field out of range: an A2 compares integers with EQ only", compare.site);
    compare.mode = static_cast<uint8_t>(mode);
    Issue(compare);
}

template <typename T, typename U>
void IssueSelect(VectorInstruction&& select, const AscendC::LocalTensor<U>& bits, AscendC::SELMODE mode) {
    RequireType<T, float, half>();
    static_assert(kIsOneOf<U, uint8_t, uint16_t, uint32_t, uint64_t>, "Select's bits have an unsigned type");
    if ((select.op == VectorOp::kSelect) == (mode == AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE)) {
        Fault("Select: illegal select mode: it does not match the kind of src1", select.site);
    }
    select.mode = static_cast<uint8_t>(mode);
    select.bits = TensorAccess::Address(bits);
    Issue(select);
}

// Select only moves its scalar, so a half travels as the number that its bits spell as an int16.
template <typename T>
Immediate ChoiceOf(T scalar) {
    int16_t bits;
    __builtin_memcpy(&bits, &scalar, sizeof(bits));
    return ImmediateOf<float>(std::is_same_v<T, half> ? bits : float{scalar});
}

}  // namespace mindspeed_sim

namespace AscendC {

template <typename T>
void Compare(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
             uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCompare<T>(Counted(VectorOp::kCompare, count, OperandOf(dst.ReinterpretCast<T>()), OperandOf(src0),
                            OperandOf(src1), {}, site),
                    mode);
}

template <typename T>
void Compare(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
             mindspeed_sim::Mask mask, mindspeed_sim::Field repeatTime, const BinaryRepeatParams& strides,
             MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCompare<T>(Strided(VectorOp::kCompare, mask.Lanes<true>(site), repeatTime, dst.ReinterpretCast<T>(), src0,
                            src1, strides, site),
                    mode);
}

template <typename T>
void Compares(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& src, T scalar, CMPMODE mode, uint32_t count,
              MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCompare<T>(Counted(VectorOp::kCompareScalar, count, OperandOf(dst.ReinterpretCast<T>()), OperandOf(src), {},
                            ImmediateOf(scalar), site),
                    mode);
}

template <typename T>
void Compares(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& src, T scalar, CMPMODE mode,
              mindspeed_sim::Mask mask, mindspeed_sim::Field repeatTime, const UnaryRepeatParams& strides,
              MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCompare<T>(Strided(VectorOp::kCompareScalar, mask.Lanes<true>(site), repeatTime, dst.ReinterpretCast<T>(), src,
                            strides, ImmediateOf(scalar), site),
                    mode);
}

// One repeat, into a register.
template <typename T>
void Compare(const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode, mindspeed_sim::Mask mask,
             const BinaryRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, float, half>();
    const LocalAddress bits = RegisterAddress(kCompareBits);
    __builtin_memset(bits.at, 0, kBlockBytes);
    Compare(TensorAccess::View<uint8_t>(bits), src0, src1, mode, mask, 1, strides, site);
}

// Stores the 128 bits of that register.
template <typename T>
void GetCmpMask(const LocalTensor<T>& dst, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCounted(VectorOp::kGetCmpMask, 16, OperandOf(dst.template ReinterpretCast<uint8_t>()),
                 {RegisterAddress(kCompareBits), Element::kUInt8}, {}, {}, site);
}

// dst is src0 where the bit is set, and src1 elsewhere. Each repeat uses a bit for each of its lanes, whatever the
// mask. With VSEL_CMPMASK_SPR, all repeats use the bits of the first.
template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE mode, uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueSelect<T>(Counted(VectorOp::kSelect, count, OperandOf(dst), OperandOf(src0), OperandOf(src1), {}, site), bits,
                   mode);
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE mode, mindspeed_sim::Mask mask, mindspeed_sim::Field repeatTime,
            const BinaryRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueSelect<T>(Strided(VectorOp::kSelect, mask.Lanes<true>(site), repeatTime, dst, src0, src1, strides, site), bits,
                   mode);
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0, T src1, SELMODE mode,
            uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueSelect<T>(Counted(VectorOp::kSelectScalar, count, OperandOf(dst), OperandOf(src0), {}, ChoiceOf(src1), site),
                   bits, mode);
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, const LocalTensor<T>& src0, T src1, SELMODE mode,
            mindspeed_sim::Mask mask, mindspeed_sim::Field repeatTime, const BinaryRepeatParams& strides,
            MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    const UnaryRepeatParams used(strides.dstBlkStride, strides.src0BlkStride, strides.dstRepStride,
                                 strides.src0RepStride);
    IssueSelect<T>(
        Strided(VectorOp::kSelectScalar, mask.Lanes<true>(site), repeatTime, dst, src0, used, ChoiceOf(src1), site),
        bits, mode);
}

}  // namespace AscendC
