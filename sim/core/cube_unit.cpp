// CPU_CAPABILITY names the instruction set of this build of the file.
#include "cube_unit.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "cube_multiply.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

// A fractal in registers, two elements to a lane. Transposing it only moves the bits of each element's index round.
struct Fractal {
    static constexpr int64_t kVecs = kFractalBytes / sizeof(Vec);

    Vec vecs[kVecs];

    C10_ALWAYS_INLINE static Fractal Read(const uint8_t* src) {
        Fractal fractal;
        for (int64_t i = 0; i < kVecs; ++i) fractal.vecs[i] = Vec::loadu(src + i * sizeof(Vec));
        return fractal;
    }

    // Each even row's elements, each with the one below it.
    C10_ALWAYS_INLINE static Fractal ReadRowPairs(const uint8_t* src) {
        alignas(64) uint32_t pairs[kFractalPairs][kSide];
        const auto* rows = reinterpret_cast<const uint16_t (*)[kSide]>(src);
        for (int64_t pair = 0; pair < kFractalPairs; ++pair) {
#if defined(CPU_CAPABILITY_AVX512)
            const __m512i order = _mm512_add_epi32(
                _mm512_mullo_epi32(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
                                   _mm512_set1_epi32(0x10001)),
                _mm512_set1_epi32(kSide << 16));
            _mm512_store_si512(pairs[pair], _mm512_permutexvar_epi16(order, _mm512_loadu_si512(rows[2 * pair])));
#else
#pragma GCC unroll 1
            for (int64_t col = 0; col < kSide; ++col)
                pairs[pair][col] = rows[2 * pair][col] | uint32_t{rows[2 * pair + 1][col]} << 16;
#endif
        }
        return Read(reinterpret_cast<const uint8_t*>(pairs));
    }

    // The first half's lanes take turns with the second's.
    C10_ALWAYS_INLINE Fractal Shuffled() const {
        Fractal to;
#pragma GCC unroll 16
        for (int64_t i = 0; i < kVecs / 2; ++i)
            std::tie(to.vecs[2 * i], to.vecs[2 * i + 1]) = at::vec::interleave2(vecs[i], vecs[i + kVecs / 2]);
        return to;
    }

    // The even lanes, and then the odd ones.
    C10_ALWAYS_INLINE Fractal Dealt() const {
        Fractal to;
#pragma GCC unroll 16
        for (int64_t i = 0; i < kVecs / 2; ++i)
            std::tie(to.vecs[i], to.vecs[i + kVecs / 2]) = at::vec::deinterleave2(vecs[2 * i], vecs[2 * i + 1]);
        return to;
    }
};

template <typename Read>
C10_ALWAYS_INLINE void LoadEach(const FractalLoad load, Read read) {
    for (int64_t repeat = 0; repeat < load.repeats; ++repeat) {
        const Fractal fractal = read(load.src.at + repeat * load.srcStride * kFractalBytes);
        uint8_t* dst = load.dst.at + repeat * (load.dstGap + 1) * kFractalBytes;
        for (int64_t i = 0; i < Fractal::kVecs; ++i) fractal.vecs[i].store(dst + i * sizeof(Vec));
    }
}

void Load(const FractalLoad& load) {
    if (!load.transpose) return LoadEach(load, [](const uint8_t* src) { return Fractal::Read(src); });
    LoadEach(load, [](const uint8_t* src) { return Fractal::ReadRowPairs(src).Shuffled().Shuffled().Shuffled(); });
}

void LoadPairs(const FractalLoad& load) {
    if (load.transpose) return LoadEach(load, [](const uint8_t* src) { return Fractal::ReadRowPairs(src); });
    LoadEach(load, [](const uint8_t* src) { return Fractal::Read(src).Dealt().Dealt().Dealt(); });
}

C10_ALWAYS_INLINE Vec Relu(Vec value) {
    return at::vec::maximum(value, Vec(0.0f));
}

template <typename T, bool relu = false>
void CopyOutAs(const ResultCopy copy) {
    if (!relu && copy.relu) return CopyOutAs<T, true>(copy);
    constexpr int64_t kRowsAhead = 4;
    for (int64_t row = 0; row < copy.rows; ++row) {
        T* dst = reinterpret_cast<T*>(copy.global) + row * copy.globalPitch;
        const auto at = [&](int64_t col) { return reinterpret_cast<float*>(copy.At(row, col / kSide)) + col % kSide; };
        int64_t col = 0;
        for (; col + 2 * kWidth <= copy.cols; col += 2 * kWidth) {
            for (size_t byte = 0; byte < 2 * kWidth * sizeof(T); byte += kCacheLineBytes)
                PrefetchToL2(reinterpret_cast<uintptr_t>(dst + col) + kRowsAhead * copy.globalPitch * sizeof(T) + byte);
            Vec low = Vec::loadu(at(col)), high = Vec::loadu(at(col + kWidth));
            if constexpr (relu) low = Relu(low), high = Relu(high);
            if constexpr (std::is_same_v<T, float>) {
                (copy.atomicAdd ? low + Vec::loadu(dst + col) : low).store(dst + col);
                (copy.atomicAdd ? high + Vec::loadu(dst + col + kWidth) : high).store(dst + col + kWidth);
            } else {
                at::vec::convert_from_float<T>(low, high).store(dst + col);
            }
        }
        for (; col < copy.cols; ++col) {
            const float value = relu && *at(col) <= 0 ? 0 : *at(col);
            dst[col] = copy.atomicAdd ? value + float{dst[col]} : value;
        }
    }
}

void CopyOut(const ResultCopy& copy) {
    if (copy.type == Element::kFloat32) return CopyOutAs<float>(copy);
    copy.type == Element::kFloat16 ? CopyOutAs<c10::Half>(copy) : CopyOutAs<c10::BFloat16>(copy);
}

template <typename T>
void CopyToL1As(const ResultToL1& copy) {
    for (int64_t strip = 0; strip < Fractals(copy.cols); ++strip) {
        const auto* from = reinterpret_cast<const float*>(copy.From(0, strip));
        T* to = reinterpret_cast<T*>(copy.To(0, strip));
        at::vec::convert(from, to, copy.rows * kSide);
        for (int64_t i = 0; copy.relu && i < copy.rows * kSide; ++i) to[i].x = from[i] <= 0 ? 0 : to[i].x;
    }
}

void CopyToL1(const ResultToL1& copy) {
    copy.type == Element::kFloat16 ? CopyToL1As<c10::Half>(copy) : CopyToL1As<c10::BFloat16>(copy);
}

}  // namespace

const CubeUnit kCubeUnit{CopyIn, FinishCopies, Load, LoadPairs, Multiply, CopyOut, CopyToL1};

}  // namespace mindspeed_sim::CPU_CAPABILITY
