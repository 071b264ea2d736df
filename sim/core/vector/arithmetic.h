// Arithmetic lane by lane.
#pragma once

#include <c10/util/bit_cast.h>

#include "exp.h"
#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

// Lanes that follow each other in memory.
struct Adjacent {
    static Vec Load(const float* start, int64_t lane) { return Vec::loadu(start + lane); }
    static Vec Load(const float* start, int64_t lane, int64_t count) { return Vec::loadu(start + lane, count); }
};

// One block read again and again, as a block stride of zero asks.
struct RepeatedBlock {
    static Vec Load(const float* start, [[maybe_unused]] int64_t lane, int64_t = 0) {
#if defined(CPU_CAPABILITY_AVX512)
        return _mm512_broadcast_f32x8(_mm256_loadu_ps(start));
#else
        return Vec::loadu(start + lane % kBlockLanes);
#endif
    }
};

// `maths` takes the old dst, src0 and src1. The compiler drops the loads that it ignores.
template <typename Second, typename Maths>
C10_ALWAYS_INLINE void MapRepeat(float* dst, const float* src0, const float* src1, Maths maths) {
    Vec results[kRepeatLanes / kWidth];
    for (int64_t lane = 0; lane < kRepeatLanes; lane += kWidth) {
        results[lane / kWidth] = maths(Vec::loadu(dst + lane), Vec::loadu(src0 + lane), Second::Load(src1, lane));
    }
    for (int64_t lane = 0; lane < kRepeatLanes; lane += kWidth) results[lane / kWidth].store(dst + lane);
}

template <typename Second, typename Maths>
void MapSomeLanes(float* dst, const float* src0, const float* src1, int64_t lanes, Maths maths) {
    for (int64_t lane = 0; lane < lanes; lane += kWidth) {
        const int64_t count = std::min(kWidth, lanes - lane);
        maths(Vec::loadu(dst + lane, count), Vec::loadu(src0 + lane, count), Second::Load(src1, lane, count))
            .store(dst + lane, count);
    }
}

template <typename Second, typename Maths>
C10_NOINLINE void Map(const VectorInstruction& in, const VectorOperand& first, const VectorOperand& second,
                      Prefetcher& prefetcher, Maths maths) {
    float* dst = Data(in.dst);
    const float* src0 = Data(first);
    const float* src1 = Data(second);
    const int64_t dstStep = in.dst.repeatStride * kBlockLanes;
    const int64_t src0Step = first.repeatStride * kBlockLanes;
    const int64_t src1Step = second.repeatStride * kBlockLanes;
    const auto advance = [&] { dst += dstStep, src0 += src0Step, src1 += src1Step; };
    const int64_t wholeRepeats = in.counted ? in.lanes / kRepeatLanes : in.lanes == kRepeatLanes ? in.repeats : 0;
    ForEachRepeat(wholeRepeats, prefetcher, [&](int64_t) {
        MapRepeat<Second>(dst, src0, src1, maths);
        advance();
    });
    const int64_t lanes = in.lanes % kRepeatLanes;
    if (lanes == 0) return;
    if (lanes % kWidth != 0) {
        for (int64_t repeat = 0; repeat < in.repeats; ++repeat, advance())
            MapSomeLanes<Second>(dst, src0, src1, lanes, maths);
        return;
    }
    ForEachRepeat(in.repeats, prefetcher, [&](int64_t) {
        for (int64_t lane = 0; lane < lanes; lane += kWidth) {
            maths(Vec::loadu(dst + lane), Vec::loadu(src0 + lane), Second::Load(src1, lane)).store(dst + lane);
        }
        advance();
    });
}

template <typename Maths>
void MapStrided(const VectorInstruction& in, const VectorOperand& first, const VectorOperand& second,
                Prefetcher& prefetcher, Maths maths) {
    if (in.dst.blockStride == 1 && first.blockStride == 1 && second.blockStride <= 1) {
        return second.blockStride == 1 ? Map<Adjacent>(in, first, second, prefetcher, maths)
                                       : Map<RepeatedBlock>(in, first, second, prefetcher, maths);
    }
    ForEachRun(in, [&](int64_t repeat, int64_t lane, int64_t count) {
        MapSomeLanes<Adjacent>(&Lane(in.dst, repeat, lane), &Lane(first, repeat, lane), &Lane(second, repeat, lane),
                               count, maths);
    });
}

template <typename Maths>
void MapBinary(const VectorInstruction& in, Prefetcher& prefetcher, Maths maths) {
    MapStrided(in, in.src0, in.src1, prefetcher, maths);
}

// The source goes second, where a repeated block is fast.
template <typename Maths>
void MapUnary(const VectorInstruction& in, Prefetcher& prefetcher, Maths maths) {
    MapStrided(in, in.dst, in.src0, prefetcher, [maths](Vec, Vec, Vec value) { return maths(value); });
}

template <typename Maths>
void MapWithFloat(const VectorInstruction& in, Prefetcher& prefetcher, Maths maths) {
    MapUnary(in, prefetcher, [maths, scalar = Vec(in.immediate.real)](Vec value) { return maths(value, scalar); });
}

// The chip rounds the product before it adds, here and in MulAddDst, so neither may be fused.
void Axpy(const VectorInstruction& in, Prefetcher& prefetcher) {
    MapStrided(in, in.dst, in.src0, prefetcher,
               [scalar = Vec(in.immediate.real)](Vec sum, Vec, Vec value) { return sum + value * scalar; });
}

// On NaN, or on zeros of both signs, the two orders return one operand each. Their union is then NaN, or -0.
C10_ALWAYS_INLINE Vec Min(Vec a, Vec b) {
    return at::vec::clamp_max(a, b) | at::vec::clamp_max(b, a);
}

C10_ALWAYS_INLINE Vec Max(Vec a, Vec b) {
    return Min(a.neg(), b.neg()).neg();
}

// Against a scalar that is neither zero nor NaN, one clamp gives the same.
template <bool largest>
void Bound(const VectorInstruction& in, Prefetcher& prefetcher) {
    if (std::abs(in.immediate.real) > 0) {
        return MapWithFloat(in, prefetcher, [](Vec value, Vec bound) {
            return largest ? at::vec::clamp_min(value, bound) : at::vec::clamp_max(value, bound);
        });
    }
    MapWithFloat(in, prefetcher, [](Vec value, Vec bound) { return largest ? Max(value, bound) : Min(value, bound); });
}

// The manual says only that the chip's Rsqrt and Reciprocal miss four digits. This keeps ten bits.
Vec Coarse(Vec value) {
    return value & Vec(c10::bit_cast<float>(~uint32_t{0} << 13));
}

// As in the manual, a negative zero is scaled too.
Vec LeakyRelu(Vec value, Vec slope) {
    const Vec negative = ((value & Vec(-0.0f)) | Vec(1.0f)) < Vec(0.0f);
    return Vec::blendv(value, value * slope, negative);
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
