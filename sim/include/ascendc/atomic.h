// While one of these is set, a copy to global memory joins its values with those that are there, and blocks may share
// the target. The order of their sums then varies, as on a chip. Fixpipe has only the sum of floats.
#pragma once

#include "ascendc/numbers.h"
#include "sim/launch.h"

namespace mindspeed_sim {

template <typename T>
void SetAtomic(Atomic::Op op) {
    static_assert(kIsOneOf<T, float, half, bfloat16_t, int32_t>, "sim/ has no atomic copies of this type");
    CurrentCore().atomic = {op, ElementOf<T>()};
}

}  // namespace mindspeed_sim

namespace AscendC {

template <typename T>
void SetAtomicAdd() {
    mindspeed_sim::SetAtomic<T>(mindspeed_sim::Atomic::Op::kAdd);
}

template <typename T>
void SetAtomicMax() {
    mindspeed_sim::SetAtomic<T>(mindspeed_sim::Atomic::Op::kMax);
}

template <typename T>
void SetAtomicMin() {
    mindspeed_sim::SetAtomic<T>(mindspeed_sim::Atomic::Op::kMin);
}

inline void DisableDmaAtomic() {
    mindspeed_sim::CurrentCore().atomic = {};
}

inline void SetAtomicNone() {
    DisableDmaAtomic();
}

}  // namespace AscendC
