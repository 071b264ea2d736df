// The element types that C++ lacks.
#pragma once

#include <cstdint>
#include <type_traits>

#include "sim/instruction.h"

namespace mindspeed_sim {

MINDSPEED_SIM_API uint16_t HalfBits(float value);
MINDSPEED_SIM_API float HalfValue(uint16_t bits);

}  // namespace mindspeed_sim

struct half {
    half() = default;
    template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
    half(T value) : bits_(mindspeed_sim::HalfBits(static_cast<float>(value))) {}
    operator float() const { return mindspeed_sim::HalfValue(bits_); }

private:
    uint16_t bits_;
};

// Storage only: an A2's scalar unit cannot cast it.
struct bfloat16_t {
    uint16_t bits;
};

namespace AscendC {

// Two lie in a byte, the first in its low bits.
struct int4b_t {};

}  // namespace AscendC

namespace mindspeed_sim {

template <typename T, typename... Candidates>
constexpr bool kIsOneOf = (std::is_same_v<T, Candidates> || ...);

template <typename T, typename First, typename... Rest>
constexpr int IndexOf() {
    if constexpr (std::is_same_v<T, First>) {
        return 0;
    } else {
        static_assert(sizeof...(Rest) > 0, "the vector unit lacks this element type");
        return 1 + IndexOf<T, Rest...>();
    }
}

template <typename T>
constexpr Element ElementOf() {
    return Element{IndexOf<T, float, half, bfloat16_t, int32_t, uint32_t, int16_t, uint16_t, int8_t, uint8_t, int64_t,
                           AscendC::int4b_t>()};
}

}  // namespace mindspeed_sim
