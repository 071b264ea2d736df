// Conversions. One to an integer saturates, and takes NaN to 0. One from float to float rounds to a whole number.
#pragma once

#include "ascendc/vector/operands.h"

namespace mindspeed_sim {

// The RoundModes that an A2 has for a pair of types, one bit each.
template <typename To, typename From>
constexpr uint8_t CastModes() {
    using AscendC::int4b_t;
    constexpr uint8_t kNone = 1, kRounding = 0b111110, kOdd = 0b1000000;
    if (std::is_same_v<From, float>) {
        if (std::is_same_v<To, half>) return kNone | kRounding | kOdd;
        return kIsOneOf<To, float, bfloat16_t, int16_t, int32_t, int64_t> ? kRounding : 0;
    }
    if (std::is_same_v<To, float>) {
        if (kIsOneOf<From, half, bfloat16_t, int16_t>) return kNone;
        return std::is_same_v<From, int32_t> ? kNone | kRounding : std::is_same_v<From, int64_t> ? kRounding : 0;
    }
    if (std::is_same_v<From, half>)
        return kIsOneOf<To, int4b_t, int8_t, uint8_t> ? kNone | kRounding
               : kIsOneOf<To, int16_t, int32_t>       ? kRounding
                                                      : 0;
    if (std::is_same_v<To, half>)
        return kIsOneOf<From, int4b_t, int8_t, uint8_t> ? kNone : std::is_same_v<From, int16_t> ? kNone | kRounding : 0;
    if (std::is_same_v<To, int32_t>)
        return std::is_same_v<From, bfloat16_t> ? kRounding : std::is_same_v<From, int64_t>;
    return std::is_same_v<From, int32_t> && kIsOneOf<To, int16_t, int64_t>;
}

[[noreturn]] MINDSPEED_SIM_API void RefuseCastMode(const VectorInstruction& cast, uint8_t modes);

template <typename To, typename From>
MINDSPEED_SIM_INLINE void IssueCast(VectorInstruction&& cast, AscendC::RoundMode mode) {
    constexpr uint8_t modes = CastModes<To, From>();
    static_assert(modes != 0, "an A2 has no plain Cast between these types");
    cast.mode = static_cast<uint8_t>(mode);
    if (!(modes >> cast.mode & 1)) RefuseCastMode(cast, modes);
    Issue(cast);
}

}  // namespace mindspeed_sim

namespace AscendC {

template <typename T, typename U>
MINDSPEED_SIM_INLINE void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
                               uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCast<T, U>(Counted(VectorOp::kCast, count, OperandOf(dst), OperandOf(src), {}, {}, site), roundMode);
}

// A repeat has as many lanes as the wider type allows, which on the narrower side are fewer than eight blocks.
template <typename T, typename U, bool isSetMask = true>
MINDSPEED_SIM_INLINE void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
                               mindspeed_sim::Mask mask, mindspeed_sim::Field repeatTime,
                               const UnaryRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCast<T, U>(Strided(VectorOp::kCast, mask.Lanes<isSetMask>(site), repeatTime, dst, src, strides, {}, site),
                    roundMode);
}

}  // namespace AscendC
