// Filling, converting and rearranging.
#pragma once

#include <cmath>

#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

template <typename Narrow>
void Widen(float* dst, const Narrow* src, int64_t count, Prefetcher& prefetcher) {
    ForEachRepeat(count / kRepeatLanes, prefetcher, [&](int64_t) {
        for (int64_t lane = 0; lane < kRepeatLanes; lane += 2 * kWidth, src += 2 * kWidth, dst += 2 * kWidth) {
            const auto [low, high] = at::vec::convert_to_float<Narrow>(at::vec::Vectorized<Narrow>::loadu(src));
            low.store(dst);
            high.store(dst + kWidth);
        }
    });
    std::copy_n(src, count % kRepeatLanes, dst);
}

template <typename Narrow>
void Round(Narrow* dst, const float* src, int64_t count, Prefetcher& prefetcher) {
    ForEachRepeat(count / kRepeatLanes, prefetcher, [&](int64_t) {
        for (int64_t lane = 0; lane < kRepeatLanes; lane += 2 * kWidth, src += 2 * kWidth, dst += 2 * kWidth) {
            at::vec::convert_from_float<Narrow>(Vec::loadu(src), Vec::loadu(src + kWidth)).store(dst);
        }
    });
    std::copy_n(src, count % kRepeatLanes, dst);
}

int32_t ToInteger(double value, AscendC::RoundMode mode) {
    using AscendC::RoundMode;
    if (std::isnan(value)) return 0;
    const double whole = mode == RoundMode::CAST_FLOOR   ? std::floor(value)
                         : mode == RoundMode::CAST_CEIL  ? std::ceil(value)
                         : mode == RoundMode::CAST_ROUND ? std::round(value)
                         : mode == RoundMode::CAST_TRUNC ? std::trunc(value)
                                                         : std::nearbyint(value);
    return static_cast<int32_t>(std::clamp<double>(whole, INT32_MIN, INT32_MAX));
}

template <typename To, typename From>
void Convert(const VectorInstruction& in, Prefetcher& prefetcher) {
    ForEachRun(in, [&](int64_t repeat, int64_t lane, int64_t count) {
        To* dst = &Lane<To>(in.dst, repeat, lane);
        const From* src = &Lane<From>(in.src0, repeat, lane);
        if constexpr (std::is_same_v<To, int32_t>) {
            std::transform(src, src + count, dst,
                           [&](float value) { return ToInteger(value, AscendC::RoundMode{in.mode}); });
        } else if constexpr (std::is_same_v<From, int32_t>) {
            std::copy_n(src, count, dst);
        } else if constexpr (std::is_same_v<To, float>) {
            Widen(dst, src, count, prefetcher);
        } else {
            Round(dst, src, count, prefetcher);
        }
    });
}

void Cast(const VectorInstruction& in, Prefetcher& prefetcher) {
    if (in.src0.type == Element::kFloat16) return Convert<float, c10::Half>(in, prefetcher);
    if (in.src0.type == Element::kBFloat16) return Convert<float, c10::BFloat16>(in, prefetcher);
    if (in.src0.type == Element::kInt32) return Convert<float, int32_t>(in, prefetcher);
    if (in.dst.type == Element::kFloat16) return Convert<c10::Half, float>(in, prefetcher);
    if (in.dst.type == Element::kBFloat16) return Convert<c10::BFloat16, float>(in, prefetcher);
    Convert<int32_t, float>(in, prefetcher);
}

void Duplicate(const VectorInstruction& in) {
    ForEachRun(in, [&](int64_t repeat, int64_t lane, int64_t count) {
        std::fill_n(&Lane<int32_t>(in.dst, repeat, lane), count, int32_t{in.immediate.integer});
    });
}

void Brcb(const VectorInstruction& in) {
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t block = 0; block < kBlocksPerRepeat; ++block) {
            std::fill_n(&Lane(in.dst, repeat, block * kBlockLanes), kBlockLanes, float{Lane(in.src0, repeat, block)});
        }
    }
}

void Gather(const VectorInstruction& in) {
    const uint8_t* base = in.src0.address.at + in.immediate.integer;
    // In locals, since a store through dst could otherwise have changed them.
    float* const dst = Data(in.dst);
    const uint32_t* const offsets = Data<uint32_t>(in.src1);
    const int64_t lanes = in.lanes;
#pragma GCC unroll 8
    for (int64_t lane = 0; lane < lanes; ++lane) std::memcpy(dst + lane, base + offsets[lane], sizeof(float));
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
