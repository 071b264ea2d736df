// CPU_CAPABILITY names the instruction set of this build of the file.
#include "cube_unit.h"

#include <algorithm>
#include <cstring>

#include "cube_multiply.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

void CopyIn(const FractalCopy& copy) {
    // Rows lie too far apart for the CPU to guess the next.
    constexpr int64_t kRowsAhead = 8;
    const int64_t bytes = copy.cols * 2;
    const int64_t pitch = copy.globalPitch * 2;
    const int64_t step = copy.blockStride * kBlockBytes;
    // Four rows at a time fill whole cache lines: a row's blocks tend to share one cache set.
    for (int64_t first = 0; first < copy.rows; first += 4) {
        const int64_t rows = std::min<int64_t>(4, copy.rows - first);
        const uint8_t* src = copy.global + first * pitch;
        uint8_t* dst = copy.local.at + first * copy.rowStride * kBlockBytes;
        for (int64_t done = 0; done < bytes; done += kBlockBytes, dst += step) {
            for (int64_t row = 0; row < rows; ++row) {
                const uint8_t* from = src + row * pitch + done;
                uint8_t* block = dst + row * copy.rowStride * kBlockBytes;
                __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + kRowsAhead * pitch));
                if (done + kBlockBytes <= bytes) {
                    std::memcpy(block, from, kBlockBytes);
                } else {
                    std::memset(block, 0, kBlockBytes);
                    std::memcpy(block, from, bytes - done);
                }
            }
        }
    }
}

// Interleaving the halves of a fractal four times transposes it, and compilers turn each round into SIMD shuffles.
C10_ALWAYS_INLINE void Interleave(uint16_t* __restrict dst, const uint16_t* __restrict src) {
    for (int64_t i = 0; i < kFractalElements / 2; ++i) {
        dst[2 * i] = src[i];
        dst[2 * i + 1] = src[i + kFractalElements / 2];
    }
}

void Load(const FractalLoad& load) {
    for (int64_t repeat = 0; repeat < load.repeats; ++repeat) {
        auto* dst = reinterpret_cast<uint16_t*>(load.dst.at + repeat * (load.dstGap + 1) * kFractalBytes);
        const auto* src = reinterpret_cast<const uint16_t*>(load.src.at + repeat * load.srcStride * kFractalBytes);
        if (!load.transpose) {
            for (int64_t i = 0; i < kFractalElements; i += 2 * kWidth) std::memcpy(dst + i, src + i, sizeof(Vec));
            continue;
        }
        alignas(64) uint16_t even[kFractalElements];
        alignas(64) uint16_t odd[kFractalElements];
        Interleave(even, src);
        Interleave(odd, even);
        Interleave(even, odd);
        Interleave(dst, even);
    }
}

C10_ALWAYS_INLINE Vec Relu(Vec value) {
    return at::vec::maximum(value, Vec(0.0f));
}

template <typename T, bool relu = false>
void CopyOutAs(const ResultCopy& copy) {
    if (!relu && copy.relu) return CopyOutAs<T, true>(copy);
    for (int64_t row = 0; row < copy.rows; ++row) {
        T* dst = reinterpret_cast<T*>(copy.global) + row * copy.globalPitch;
        const auto at = [&](int64_t col) { return reinterpret_cast<float*>(copy.At(row, col / kSide)) + col % kSide; };
        int64_t col = 0;
        for (; col + 2 * kWidth <= copy.cols; col += 2 * kWidth) {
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

const CubeUnit kCubeUnit{CopyIn, Load, Multiply, CopyOut, CopyToL1};

}  // namespace mindspeed_sim::CPU_CAPABILITY
