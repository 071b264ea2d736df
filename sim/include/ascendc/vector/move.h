// Calls that fill, convert or rearrange.
#pragma once

#include "ascendc/vector/operands.h"

namespace mindspeed_sim {

template <typename To, typename From>
void IssueCast(VectorInstruction cast, AscendC::RoundMode mode) {
    constexpr bool widens = std::is_same_v<To, float> && kIsOneOf<From, half, bfloat16_t>;
    constexpr bool toInteger = std::is_same_v<From, float> && std::is_same_v<To, int32_t>;
    static_assert((std::is_same_v<To, float> && kIsOneOf<From, half, bfloat16_t, int32_t>) ||
                      (std::is_same_v<From, float> && kIsOneOf<To, half, bfloat16_t, int32_t>),
                  "sim/ casts between float and half, bfloat16_t or int32_t only");
    const bool rounds = mode != AscendC::RoundMode::CAST_NONE;
    if (widens && rounds) Fault("Cast: illegal cast mode: widening takes CAST_NONE", cast.site);
    if (std::is_same_v<To, bfloat16_t> && !rounds)
        Fault("Cast: illegal cast mode: float to bf16 needs a rounding mode", cast.site);
    if (toInteger && !rounds) Fault("Cast: illegal cast mode: float to int32 needs a rounding mode", cast.site);
    if (!toInteger && mode > AscendC::RoundMode::CAST_RINT)
        Fault("Cast: sim/ rounds to a float type with CAST_RINT only", cast.site);
    cast.mode = static_cast<uint8_t>(mode);
    Issue(cast);
}

}  // namespace mindspeed_sim

namespace AscendC {

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, const int32_t& count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCounted(VectorOp::kDuplicate, count, OperandOf(dst), {}, {}, ImmediateOf(scalar), site);
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, uint64_t mask, mindspeed_sim::Field repeatTime,
               mindspeed_sim::Field dstBlockStride, mindspeed_sim::Field dstRepeatStride, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    Issue(VectorInstruction{VectorOp::kDuplicate, false, static_cast<Field>(mask), repeatTime,
                            OperandOf(dst, dstBlockStride, dstRepeatStride), VectorOperand{}, VectorOperand{},
                            ImmediateOf(scalar), site});
}

// A cast to int32 saturates, and takes NaN to 0.
template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode, uint32_t count,
          MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCast<T, U>(Counted(VectorOp::kCast, count, OperandOf(dst), OperandOf(src), {}, {}, site), roundMode);
}

// A repeat has 64 lanes, which on a 16-bit side are four blocks.
template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode, uint64_t mask,
          mindspeed_sim::Field repeatTime, const UnaryRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCast<T, U>(Strided(VectorOp::kCast, mask, repeatTime, dst, src, strides, {}, site), roundMode);
}

// Within the unified buffer. A tail short of a whole block is dropped.
template <typename T>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    constexpr uint32_t perBlock = kBlockBytes / sizeof(T);
    IssueCounted(VectorOp::kCopy, count / perBlock * perBlock, OperandOf(dst), OperandOf(src), {}, {}, site);
}

// Fills one block of dst with each element of src, eight elements a repeat.
template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, mindspeed_sim::Field repeatTime,
          const BrcbRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireFloat<T>();
    Issue(VectorInstruction{VectorOp::kBrcb, false, 64, repeatTime,
                            OperandOf(dst, strides.dstBlkStride, strides.dstRepStride), OperandOf(src, 1, 1),
                            VectorOperand{}, Immediate{}, site});
}

// dst[i] is the element srcBaseAddr + srcOffset[i] bytes into src.
template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& srcOffset,
            uint32_t srcBaseAddr, uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireFloat<T>();
    IssueCounted(VectorOp::kGather, count, OperandOf(dst), OperandOf(src), OperandOf(srcOffset),
                 ImmediateOf(static_cast<int32_t>(srcBaseAddr)), site);
}

}  // namespace AscendC
