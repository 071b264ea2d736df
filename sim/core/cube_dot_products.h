// Mmad in bfloat16 by AVX-512's dot products, which take two steps of k at once and need no widening. They count
// subnormal numbers as zero. Only cube_multiply.h includes this.
#pragma once

#include <immintrin.h>

#include <algorithm>

#include "cube_unit.h"

#define MINDSPEED_WITH_DOT_PRODUCTS __attribute__((target("avx512bf16")))

namespace mindspeed_sim::CPU_CAPABILITY::dot_products {

// A pair is two steps of k in 32 bits.
constexpr int64_t kFractalPairs = kFractalSide / 2;
// The steps of k that are transposed at once, and the rows of c that stay in registers.
constexpr int64_t kDepth = 256;
constexpr int64_t kRows = 8;

inline bool Available() {
    return __builtin_cpu_supports("avx512bf16");
}

// From the pairs of each column to the columns of each pair: parting even and odd words three times does it.
inline void Transpose(__m512i* dst, const uint8_t* fractal) {
    const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    __m512i rounds[4][kFractalPairs];
#pragma GCC unroll 8
    for (int i = 0; i < kFractalPairs; ++i) rounds[0][i] = _mm512_loadu_si512(fractal + i * sizeof(__m512i));
#pragma GCC unroll 12
    for (int i = 0; i < 12; ++i) {
        const __m512i* from = rounds[i / 4] + i % 4 * 2;
        rounds[i / 4 + 1][i % 4] = _mm512_permutex2var_epi32(from[0], even, from[1]);
        rounds[i / 4 + 1][i % 4 + 4] = _mm512_permutex2var_epi32(from[0], odd, from[1]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kFractalPairs; ++i) dst[i] = rounds[3][i];
}

// kRows rows of `strips` strips of c, for the steps of k from `front` on that b holds.
template <int strips>
MINDSPEED_WITH_DOT_PRODUCTS void MultiplyRows(const CubeMultiply& in, int64_t row, int64_t strip, int64_t front,
                                              const __m512i (*b)[kDepth / 2]) {
    const int64_t k = std::min(kDepth, in.k - front);
    const bool accumulate = in.accumulate || front > 0;
    __m512 sums[kRows * strips];
    uint8_t* const c[] = {in.C(row, strip), in.C(row, strip + strips - 1)};
#pragma GCC unroll 16
    for (int i = 0; i < kRows * strips; ++i)
        sums[i] = accumulate ? _mm512_loadu_ps(c[i % strips] + i / strips * kResultRowBytes) : _mm512_setzero_ps();
    const auto* a = reinterpret_cast<const int32_t*>(in.A(row, front / kFractalSide));
    const auto add = [&](int64_t pair, int32_t mask) MINDSPEED_WITH_DOT_PRODUCTS __attribute__((always_inline)) {
        const int32_t* factors = a + pair / kFractalPairs * kFractalPairs * kFractalSide + pair % kFractalPairs;
#pragma GCC unroll 16
        for (int i = 0; i < kRows * strips; ++i) {
            const __m512i left = _mm512_set1_epi32(factors[i / strips * kFractalPairs] & mask);
            const __m512i right = b[i % strips][pair] & _mm512_set1_epi32(mask);
            sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)left, (__m512bh)right);
        }
    };
    for (uint64_t pair = 0; pair < static_cast<uint64_t>(k / 2); ++pair) add(pair, ~0);
    // What lies past an odd k may be NaN.
    if (k % 2 != 0) add(k / 2, 0xFFFF);
#pragma GCC unroll 16
    for (int i = 0; i < kRows * strips; ++i) _mm512_storeu_ps(c[i % strips] + i / strips * kResultRowBytes, sums[i]);
}

inline void Multiply(const CubeMultiply& in) {
    __m512i b[2][kDepth / 2];
    for (int64_t front = 0; front < in.k; front += kDepth) {
        for (int64_t strip = 0; strip < Fractals(in.n); strip += 2) {
            const int64_t strips = std::min<int64_t>(2, Fractals(in.n) - strip);
            for (int64_t step = 0; step < std::min(kDepth, in.k - front); step += kFractalSide) {
                for (int64_t i = 0; i < strips; ++i)
                    Transpose(b[i] + step / 2, in.B((strip + i) * kFractalSide, (front + step) / kFractalSide));
            }
            for (int64_t row = 0; row < Fractals(in.m) * kFractalSide; row += kRows)
                strips == 2 ? MultiplyRows<2>(in, row, strip, front, b) : MultiplyRows<1>(in, row, strip, front, b);
        }
    }
}

}  // namespace mindspeed_sim::CPU_CAPABILITY::dot_products
