// Comparisons into bits, and selection by them.
#pragma once

#include "../footprint.h"
#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

// Between a vector whose lanes are all ones or all zeros, and one bit a lane.
C10_ALWAYS_INLINE uint64_t ToBits(Vec mask) {
#if defined(CPU_CAPABILITY_AVX512)
    return _mm512_movepi32_mask(_mm512_castps_si512(mask));
#elif defined(CPU_CAPABILITY_AVX2)
    return _mm256_movemask_ps(mask);
#else
    return ~mask.zero_mask() & ((1 << kWidth) - 1);
#endif
}

C10_ALWAYS_INLINE Vec FromBits(uint64_t bits) {
    using Integers = at::vec::Vectorized<int32_t>;
    static constexpr int32_t kLaneBits[] = {1,   2,   4,    8,    16,   32,   64,    128,
                                            256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    static_assert(kWidth <= 16);
    const Integers laneBits = Integers::loadu(kLaneBits);
    return at::vec::cast<float>((Integers(static_cast<int32_t>(bits & 0xFFFF)) & laneBits) == laneBits);
}

// An operand, or the scalar that stands for it, a whole repeat at a time.
class RepeatReader {
public:
    RepeatReader(const VectorOperand& operand, bool isScalar, float scalar) : operand_(operand), isScalar_(isScalar) {
        std::fill_n(copy_, kRepeatLanes, scalar);
    }

    // Only the first `lanes` of the result are the operand's.
    C10_ALWAYS_INLINE const float* Read(int64_t repeat, int64_t lanes) {
        if (isScalar_) return copy_;
        if (operand_.blockStride == 1 && lanes == kRepeatLanes) return &Lane(operand_, repeat, 0);
        for (int64_t lane = 0; lane < lanes; lane += kBlockLanes)
            std::memcpy(copy_ + lane, &Lane(operand_, repeat, lane), kBlockBytes);
        return copy_;
    }

private:
    VectorOperand operand_;
    bool isScalar_;
    float copy_[kRepeatLanes];
};

template <typename Holds>
void Compare(const VectorInstruction& in, Prefetcher& prefetcher, Holds holds) {
    RepeatReader first(in.src0, false, 0), second(in.src1, !IsBinary(in.op), in.immediate.real);
    uint64_t* dst = Data<uint64_t>(in.dst);
    ForEachRepeat(in.counted ? in.lanes / kRepeatLanes : in.repeats, prefetcher, [&](int64_t repeat) {
        const float* a = first.Read(repeat, kRepeatLanes);
        const float* b = second.Read(repeat, kRepeatLanes);
        uint64_t bits = 0;
        for (int64_t lane = 0; lane < kRepeatLanes; lane += kWidth)
            bits |= ToBits(holds(Vec::loadu(a + lane), Vec::loadu(b + lane))) << lane;
        dst[repeat] = bits;
    });
}

C10_NOINLINE void Compare(const VectorInstruction& in, Prefetcher& prefetcher) {
    using AscendC::CMPMODE;
    if (IsInteger(in.src0.type)) {
        return Compare(in, prefetcher, [](Vec a, Vec b) {
            return at::vec::cast<float>(at::vec::cast<int32_t>(a) == at::vec::cast<int32_t>(b));
        });
    }
    switch (CMPMODE{in.mode}) {
        case CMPMODE::LT:
            return Compare(in, prefetcher, [](Vec a, Vec b) { return a < b; });
        case CMPMODE::GT:
            return Compare(in, prefetcher, [](Vec a, Vec b) { return a > b; });
        case CMPMODE::EQ:
            return Compare(in, prefetcher, [](Vec a, Vec b) { return a == b; });
        case CMPMODE::LE:
            return Compare(in, prefetcher, [](Vec a, Vec b) { return a <= b; });
        case CMPMODE::GE:
            return Compare(in, prefetcher, [](Vec a, Vec b) { return a >= b; });
        case CMPMODE::NE:
            return Compare(in, prefetcher, [](Vec a, Vec b) { return (a < b) | (a > b); });
    }
}

C10_NOINLINE void Select(const VectorInstruction& in, Prefetcher& prefetcher) {
    RepeatReader first(in.src0, false, 0), second(in.src1, !IsBinary(in.op), in.immediate.real);
    const VectorOperand dst = in.dst;
    const int64_t repeats = in.counted ? (in.lanes + kRepeatLanes - 1) / kRepeatLanes : in.repeats;
    ForEachRepeat(repeats, prefetcher, [&](int64_t repeat) {
        const int64_t lanes = std::min(kRepeatLanes, in.lanes - (in.counted ? repeat * kRepeatLanes : 0));
        const float* a = first.Read(repeat, lanes);
        const float* b = second.Read(repeat, lanes);
        const uint64_t bits = reinterpret_cast<const uint64_t*>(in.bits.at)[ReusesBits(in) ? 0 : repeat];
        const bool whole = dst.blockStride == 1 && lanes == kRepeatLanes;
        float some[kRepeatLanes];
        float* chosen = whole ? &Lane(dst, repeat, 0) : some;
        for (int64_t lane = 0; lane < kRepeatLanes; lane += kWidth)
            Vec::blendv(Vec::loadu(b + lane), Vec::loadu(a + lane), FromBits(bits >> lane)).store(chosen + lane);
        for (int64_t lane = 0; !whole && lane < lanes; ++lane) Lane(dst, repeat, lane) = some[lane];
    });
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
