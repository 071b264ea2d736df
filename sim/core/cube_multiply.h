// What Mmad computes. Only cube_unit.cpp includes this, once for each instruction set.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <memory>

#include "cube_copy_in.h"

#if defined(CPU_CAPABILITY_AVX512) && __has_include(<avx512bf16intrin.h>)
#include "cube_dot_products.h"
#endif

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

using Vec = at::vec::Vectorized<float>;

constexpr int64_t kSide = kFractalSide;
constexpr int64_t kFractalElements = kSide * kSide;
constexpr int64_t kWidth = Vec::size();
constexpr int64_t kVecsPerRow = kSide / kWidth;

template <typename Narrow>
C10_ALWAYS_INLINE void WidenFractal(float* dst, int64_t pitch, const uint8_t* fractal) {
    const auto* src = reinterpret_cast<const Narrow*>(fractal);
    for (int64_t i = 0; i < kFractalElements; i += 2 * kWidth) {
        const auto [low, high] = at::vec::convert_to_float<Narrow>(at::vec::Vectorized<Narrow>::loadu(src + i));
        low.store(dst + i / kSide * pitch + i % kSide);
        high.store(dst + (i + kWidth) / kSide * pitch + (i + kWidth) % kSide);
    }
}

// From a fractal of L0B to a row of floats for each step of k.
template <typename Narrow>
C10_ALWAYS_INLINE void WidenPairs(float* dst, const uint8_t* fractal) {
    using Integers = at::vec::Vectorized<int32_t>;
    for (int64_t i = 0; i < kFractalPairs * kSide; i += kWidth) {
        const uint8_t* pairs = fractal + i * sizeof(int32_t);
        float* const first = dst + i / kSide * 2 * kSide + i % kSide;
        if constexpr (std::is_same_v<Narrow, c10::BFloat16>) {
            (Integers::loadu(pairs) << Integers(16)).store(first);
            (Integers::loadu(pairs) & Integers(~0xFFFF)).store(first + kSide);
        } else {
            const auto [low, high] = at::vec::convert_to_float<Narrow>(at::vec::Vectorized<Narrow>::loadu(pairs));
            const auto [even, odd] = at::vec::deinterleave2(low, high);
            even.store(first);
            odd.store(first + kSide);
        }
    }
}

// `rows` rows of one strip of c, kept in registers. Each sum runs in the order of k, so the bits never vary.
template <int64_t rows>
C10_ALWAYS_INLINE void MultiplyRows(float* c, const float* a, int64_t pitch, const float* b, int64_t k, bool accumulate,
                                    PendingCopies& pending) {
    Vec sums[rows * kVecsPerRow];
#pragma GCC unroll 32
    for (int64_t i = 0; i < rows * kVecsPerRow; ++i) sums[i] = accumulate ? Vec::loadu(c + i * kWidth) : Vec(0.0f);
    const auto add = [&](int64_t step) __attribute__((always_inline)) {
#pragma GCC unroll 16
        for (int64_t row = 0; row < rows; ++row) {
            const Vec factor(a[row * pitch + step]);
#pragma GCC unroll 4
            for (int64_t part = 0; part < kVecsPerRow; ++part) {
                Vec& sum = sums[row * kVecsPerRow + part];
                sum = at::vec::fmadd(factor, Vec::loadu(b + step * kSide + part * kWidth), sum);
            }
        }
    };
    for (; k >= kSide; k -= kSide, a += kSide, b += kFractalElements) {
#pragma GCC unroll 16
        for (int64_t step = 0; step < kSide; ++step) add(step);
        AdvanceCopies(pending);
    }
#pragma GCC unroll 1
    for (int64_t step = 0; step < k; ++step) add(step);
#pragma GCC unroll 32
    for (int64_t i = 0; i < rows * kVecsPerRow; ++i) sums[i].store(c + i * kWidth);
}

// The steps of k that are widened at once. The odd pitch keeps the rows of a in different cache sets.
constexpr int64_t kDepth = 128;
constexpr int64_t kPitch = kDepth + kSide;
constexpr int64_t kMaxRows = 128;

// The rows are a multiple of kFewRows.
constexpr int64_t kFewRows = 4;
C10_NOINLINE void MultiplyStrip(float* c, const float* a, const float* b, int64_t rows, int64_t k, bool accumulate,
                                PendingCopies& pending) {
    constexpr int64_t kMany = kVecsPerRow == 1 ? 16 : 6;
    int64_t row = 0;
    for (; row + kMany <= rows && rows - row != 2 * kFewRows; row += kMany)
        MultiplyRows<kMany>(c + row * kSide, a + row * kPitch, kPitch, b, k, accumulate, pending);
    for (; row < rows; row += kFewRows)
        MultiplyRows<kFewRows>(c + row * kSide, a + row * kPitch, kPitch, b, k, accumulate, pending);
}

template <typename Narrow>
void MultiplyAs(const CubeMultiply& in, PendingCopies& pending) {
    struct alignas(64) Widened {
        float a[kMaxRows * kPitch];
        float b[kDepth * kSide];
    };
    thread_local const auto widened = std::make_unique<Widened>();
    auto& [a, b] = *widened;
    for (int64_t top = 0; top < in.m; top += kMaxRows) {
        const int64_t rows = std::min(kMaxRows, (in.m - top + kFewRows - 1) / kFewRows * kFewRows);
        for (int64_t front = 0; front < in.k; front += kDepth) {
            const int64_t k = std::min(kDepth, in.k - front);
            for (int64_t row = 0; row < rows; row += kSide) {
                for (int64_t step = 0; step < k; step += kSide)
                    WidenFractal<Narrow>(a + row * kPitch + step, kPitch, in.A(top + row, (front + step) / kSide));
            }
            for (int64_t strip = 0; strip < Fractals(in.n); ++strip) {
                for (int64_t step = 0; step < k; step += kSide)
                    WidenPairs<Narrow>(b + step * kSide, in.B(strip * kSide, (front + step) / kSide));
                MultiplyStrip(reinterpret_cast<float*>(in.C(top, strip)), a, b, rows, k, in.accumulate || front > 0,
                              pending);
            }
        }
    }
}

void Multiply(const CubeMultiply& in, PendingCopies& pending) {
    if (in.k <= 0) return;
#ifdef MINDSPEED_WITH_DOT_PRODUCTS
    if (in.type != Element::kFloat16 && dot_products::Available()) return dot_products::Multiply(in, pending);
#endif
    in.type == Element::kFloat16 ? MultiplyAs<c10::Half>(in, pending) : MultiplyAs<c10::BFloat16>(in, pending);
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
