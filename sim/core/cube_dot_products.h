// Mmad in bfloat16 by AVX-512's dot products, which take two steps of k at once and need no widening. They count
// subnormal numbers as zero. Only cube_multiply.h includes this.
#pragma once

#include <immintrin.h>

#include "cube_copy_in.h"

#define MINDSPEED_WITH_DOT_PRODUCTS __attribute__((target("avx512bf16")))

namespace mindspeed_sim::CPU_CAPABILITY::dot_products {

// The rows of c that stay in registers.
constexpr int64_t kRows = 8;

inline bool Available() {
    return __builtin_cpu_supports("avx512bf16");
}

// Every row of `strips` strips of c.
template <int strips>
MINDSPEED_WITH_DOT_PRODUCTS static void MultiplyStrips(const CubeMultiply in, int64_t strip, PendingCopies& pending) {
    const int64_t stepBytes = in.B(0, 1) - in.B(0, 0), stripBytes = in.C(0, 1) - in.C(0, 0);
    for (int64_t row = 0; row < in.m; row += kRows) {
        uint8_t* const c = in.C(row, strip);
        const auto sumAt = [&](int i) { return c + i % strips * stripBytes + i / strips * kResultRowBytes; };
        __m512 sums[kRows * strips];
#pragma GCC unroll 16
        for (int i = 0; i < kRows * strips; ++i)
            sums[i] = in.accumulate ? _mm512_loadu_ps(sumAt(i)) : _mm512_setzero_ps();
        const uint8_t* a = in.A(row, 0);
        const uint8_t* b = in.B(strip * kFractalSide, 0);
        const auto add = [&](int64_t pair, int32_t mask) MINDSPEED_WITH_DOT_PRODUCTS __attribute__((always_inline)) {
#pragma GCC unroll 16
            for (int i = 0; i < kRows * strips; ++i) {
                const int32_t factors = reinterpret_cast<const int32_t*>(a + i / strips * kBlockBytes)[pair];
                const __m512i left = _mm512_set1_epi32(factors & mask);
                const __m512i right = _mm512_loadu_si512(b + i % strips * kFractalBytes + pair * sizeof(__m512i));
                sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)left, (__m512bh)(right & _mm512_set1_epi32(mask)));
            }
        };
        int64_t left = in.k;
        for (; left >= kFractalSide; left -= kFractalSide, a += kFractalBytes, b += stepBytes) {
#pragma GCC unroll 8
            for (int64_t pair = 0; pair < kFractalPairs; ++pair) add(pair, ~0);
            AdvanceCopies(pending);
        }
        // What lies past an odd k may be NaN.
        for (int64_t pair = 0; left > 0; ++pair, left -= 2) add(pair, left == 1 ? 0xFFFF : ~0);
#pragma GCC unroll 16
        for (int i = 0; i < kRows * strips; ++i) _mm512_storeu_ps(sumAt(i), sums[i]);
    }
}

static void Multiply(const CubeMultiply& in, PendingCopies& pending) {
    int64_t strip = 0;
    for (; strip + 2 <= Fractals(in.n); strip += 2) MultiplyStrips<2>(in, strip, pending);
    if (strip < Fractals(in.n)) MultiplyStrips<1>(in, strip, pending);
}

}  // namespace mindspeed_sim::CPU_CAPABILITY::dot_products
