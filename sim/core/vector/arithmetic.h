// Arithmetic lane by lane.
#pragma once

#include <c10/util/bit_cast.h>

#include "exp.h"
#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

// `maths` takes the old dst, src0 and src1. The compiler drops the loads that it ignores.
template <typename First, typename Second, typename Maths>
C10_ALWAYS_INLINE void MapRepeat(float* dst, First src0, Second src1, Maths maths) {
    Vec results[kRepeatLanes / kWidth];
    for (int64_t lane = 0; lane < kRepeatLanes; lane += kWidth)
        results[lane / kWidth] = maths(Vec::loadu(dst + lane), src0.Load(lane), src1.Load(lane));
    for (int64_t lane = 0; lane < kRepeatLanes; lane += kWidth) results[lane / kWidth].store(dst + lane);
}

// The lanes of dst are adjacent.
template <typename First, typename Second, typename Maths>
C10_NOINLINE void Map(const VectorInstruction& in, const VectorOperand& first, const VectorOperand& second,
                      Prefetcher& prefetcher, Maths maths) {
    float* dst = Data(in.dst);
    First src0(first);
    Second src1(second);
    const int64_t dstStep = in.dst.repeatStride * kBlockLanes;
    const int64_t src0Step = first.repeatStride * kBlockLanes;
    const int64_t src1Step = second.repeatStride * kBlockLanes;
    const auto advance = [&] { dst += dstStep, src0.start += src0Step, src1.start += src1Step; };
    const int64_t lanes = in.lanes % kRepeatLanes, repeats = in.repeats;
    const int64_t wholeRepeats = in.counted ? in.lanes / kRepeatLanes : in.lanes == kRepeatLanes ? repeats : 0;
    ForEachRepeat(wholeRepeats, prefetcher, [&](int64_t) __attribute__((always_inline)) {
        MapRepeat(dst, src0, src1, maths);
        advance();
    });
    if (lanes == 0) return;
    ForEachRepeat(repeats, prefetcher, [&](int64_t) __attribute__((always_inline)) {
        int64_t lane = 0;
#pragma GCC unroll 1
        for (; lane + kWidth <= lanes; lane += kWidth)
            maths(Vec::loadu(dst + lane), src0.Load(lane), src1.Load(lane)).store(dst + lane);
        if (const int64_t count = lanes - lane; count > 0)
            maths(Vec::loadu(dst + lane, count), src0.Load(lane, count), src1.Load(lane, count))
                .store(dst + lane, count);
        advance();
    });
}

// Each block of dst becomes an instruction of its own.
template <typename Maths>
C10_NOINLINE void MapToSpaced(const VectorInstruction& in, const VectorOperand& first, const VectorOperand& second,
                              Prefetcher& prefetcher, Maths maths) {
    VectorInstruction block = in;
    block.repeats = 1;
    ForEachRun(in, [&](int64_t repeat, int64_t lane, int64_t count) {
        const auto at = [&](const VectorOperand& operand) {
            return VectorOperand{{reinterpret_cast<uint8_t*>(&Lane(operand, repeat, lane))}};
        };
        block.lanes = count, block.dst = at(in.dst);
        Map<Adjacent, Adjacent>(block, at(first), at(second), prefetcher, maths);
    });
}

template <typename Maths>
C10_ALWAYS_INLINE void MapStrided(const VectorInstruction& in, const VectorOperand& first, const VectorOperand& second,
                                  Prefetcher& prefetcher, Maths maths) {
    if (in.dst.blockStride != 1) return MapToSpaced(in, first, second, prefetcher, maths);
    if (first.blockStride != 1 || second.blockStride > 1 || second.blockStride < 0)
        return Map<Spaced, Spaced>(in, first, second, prefetcher, maths);
    second.blockStride == 1 ? Map<Adjacent, Adjacent>(in, first, second, prefetcher, maths)
                            : Map<Adjacent, RepeatedBlock>(in, first, second, prefetcher, maths);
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
    MapUnary(in, prefetcher, [maths, scalar = in.immediate.real](Vec value) { return maths(value, Vec(scalar)); });
}

// The chip rounds the product before it adds, here and in MulAddDst, so neither may be fused.
void Axpy(const VectorInstruction& in, Prefetcher& prefetcher) {
    MapStrided(in, in.dst, in.src0, prefetcher,
               [scalar = in.immediate.real](Vec sum, Vec, Vec value) { return sum + value * Vec(scalar); });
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
