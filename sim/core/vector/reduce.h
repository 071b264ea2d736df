// Reducing each repeat, block or pair to one value.
#pragma once

#include "../elements.h"
#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

template <typename Join>
Vec JoinNeighbours(const float* values, Join join) {
    const auto [even, odd] = at::vec::deinterleave2(Vec::loadu(values), Vec::loadu(values + kWidth));
    return join(even, odd);
}

// The chip joins neighbours, level by level. Doing a vector's worth of repeats together keeps every level in SIMD.
template <int64_t results, typename Join>
C10_NOINLINE void Reduce(const VectorInstruction& in, float neutral, Join join) {
    if (in.dst.type != Element::kFloat32 || in.mode != uint8_t(AscendC::ReduceOrder::ORDER_ONLY_VALUE))
        return ReduceEachLane(in);
    const int64_t written =
        results == 1 ? 1 : std::min(results, (in.lanes * results + kRepeatLanes - 1) / kRepeatLanes);
    const bool whole = in.lanes == kRepeatLanes && in.src0.blockStride == 1;
    const VectorOperand src = in.src0;
    const int64_t count = in.lanes;
    constexpr int64_t kPairs = kRepeatLanes / 2;
    for (int64_t first = 0; first < in.repeats; first += kWidth) {
        const int64_t repeats = std::min(kWidth, in.repeats - first);
        alignas(64) float joined[kWidth * kPairs];
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            float masked[kRepeatLanes];
            Spaced blocks(src);
            blocks.start = &Lane(src, first + repeat, 0);
            for (int64_t lane = 0; !whole && lane < kRepeatLanes; lane += kWidth) {
                const int64_t some = std::clamp<int64_t>(count - lane, 0, kWidth);
                (some == 0 ? Vec(neutral) : Vec::set(Vec(neutral), blocks.Load(lane, some), some)).store(masked + lane);
            }
            const float* lanes = whole ? blocks.start : masked;
            for (int64_t pair = 0; pair < kPairs; pair += kWidth) {
                JoinNeighbours(lanes + 2 * pair, join).store(joined + repeat * kPairs + pair);
            }
        }
        for (int64_t left = kPairs / 2; left >= results; left /= 2) {
            for (int64_t pair = 0; pair < repeats * left; pair += kWidth)
                JoinNeighbours(joined + 2 * pair, join).store(joined + pair);
        }
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            float* dst = Data(in.dst) + (first + repeat) * in.dst.repeatStride * results;
            written == results ? std::memcpy(dst, joined + repeat * results, results * sizeof(float))
                               : std::memcpy(dst, joined + repeat * results, written * sizeof(float));
        }
    }
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
