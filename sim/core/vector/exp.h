// exp, on several vectors in step. One vector's polynomial is a long chain, and ATen's exp leaves the CPU waiting on
// it.
#pragma once

#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

template <int count, typename Step>
C10_ALWAYS_INLINE void InStep(Step step) {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) step(i);
}

// Below this size, exp is a normal float.
constexpr float kOrdinaryExponent = 87.0f;

// Puts right the lanes that are not ordinary. Those that masking has sent far down are common, and need no library
// call.
C10_NOINLINE Vec MendExp(Vec x, Vec ordinaryResult) {
    const Vec ordinary = x.abs() < Vec(kOrdinaryExponent), known = ordinary | (x < Vec(-104.0f));
    const Vec result = ordinaryResult & ordinary;
    return known.zero_mask() == 0 ? result : Vec::blendv(x.exp(), result, known);
}

// exp(x) = 2^n exp(r), with n the nearest integer to x / ln 2, and exp(r) from its Taylor series.
template <int count, typename Load>
C10_ALWAYS_INLINE void ExpOf(Vec (&result)[count], Load x) {
    using Integers = at::vec::Vectorized<int32_t>;
    // Adding this leaves the exponent field of 2^n in the lowest bits. n times the first part of ln 2 is exact.
    const Vec rounder(0x1.8p23f + 127), log2e(1.44269504f), ln2High(-0x1.63p-1f), ln2Low(2.12194440e-4f);
    Vec n[count], r[count];
    InStep<count>([&](int i) { n[i] = at::vec::fmadd(x(i), log2e, rounder); });
    InStep<count>([&](int i) { r[i] = at::vec::fmadd(n[i] - rounder, ln2High, x(i)); });
    InStep<count>([&](int i) { r[i] = at::vec::fmadd(n[i] - rounder, ln2Low, r[i]); });
    InStep<count>([&](int i) { result[i] = Vec(1.0f / 720); });
#pragma GCC unroll 6
    for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        InStep<count>([&](int i) { result[i] = at::vec::fmadd(result[i], r[i], Vec(coefficient)); });
    }
    // A NaN needs no mending, so it does not matter whether the clamp keeps it.
    Vec largest(0.0f);
    InStep<count>([&](int i) {
        result[i] = result[i] * at::vec::cast<float>(at::vec::cast<int32_t>(n[i]) << Integers(23));
        largest = at::vec::clamp_min(largest, x(i).abs());
    });
    if (C10_LIKELY((largest < Vec(kOrdinaryExponent)).zero_mask() == 0)) return;
    InStep<count>([&](int i) { result[i] = MendExp(x(i), result[i]); });
}

// Map's maths for Exp, whose source goes second.
struct Exponential {
    Vec operator()(Vec, Vec, Vec x) const {
        Vec result[1];
        ExpOf(result, [x](int) { return x; });
        return result[0];
    }
};

template <typename Ignored, typename Source>
C10_ALWAYS_INLINE void MapRepeat(float* dst, Ignored, Source src, Exponential) {
    constexpr int kTogether = 4;
    for (int64_t lane = 0; lane < kRepeatLanes; lane += kTogether * kWidth) {
        Vec result[kTogether];
        ExpOf(result, [=](int i) { return src.Load(lane + i * kWidth); });
        InStep<kTogether>([&](int i) { result[i].store(dst + lane + i * kWidth); });
    }
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
