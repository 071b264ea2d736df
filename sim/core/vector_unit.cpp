// What each vector instruction computes. CPU_CAPABILITY names the instruction set of this build of the file.
#include "vector_unit.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstring>

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

using Vec = at::vec::Vectorized<float>;

constexpr int64_t kWidth = Vec::size();
constexpr int64_t kBlockLanes = kBlockBytes / sizeof(float);
constexpr int64_t kRepeatLanes = kBlockLanes * kBlocksPerRepeat;

template <typename T = float>
T* Data(const VectorOperand& operand) {
    return reinterpret_cast<T*>(operand.address.at);
}

float* RepeatStart(const VectorOperand& operand, int64_t repeat) {
    return Data(operand) + repeat * operand.repeatStride * kBlockLanes;
}

float& Lane(const VectorOperand& operand, int64_t repeat, int64_t lane) {
    return RepeatStart(operand, repeat)[lane / kBlockLanes * operand.blockStride * kBlockLanes + lane % kBlockLanes];
}

// Lanes that follow each other in memory.
struct Adjacent {
    const float* data;

    Vec Load(int64_t lane) const { return Vec::loadu(data + lane); }
    Vec Load(int64_t lane, int64_t count) const { return Vec::loadu(data + lane, count); }
};

// One block read again and again, as a block stride of zero asks.
struct RepeatedBlock {
    const float* data;

    Vec Load(int64_t lane, int64_t = 0) const {
#if defined(CPU_CAPABILITY_AVX512)
        static_cast<void>(lane);
        return _mm512_broadcast_f32x8(_mm256_loadu_ps(data));
#else
        return Vec::loadu(data + lane % kBlockLanes);
#endif
    }
};

// `maths` takes the old dst, src0 and src1. The compiler drops the loads that it ignores.
template <typename Second, typename Maths>
C10_ALWAYS_INLINE void MapLanes(float* dst, const float* src0, Second src1, int64_t count, Maths maths) {
    int64_t lane = 0;
#pragma GCC unroll 4
    for (; lane + kWidth <= count; lane += kWidth) {
        maths(Vec::loadu(dst + lane), Vec::loadu(src0 + lane), src1.Load(lane)).store(dst + lane);
    }
    if (const int64_t rest = count - lane; rest > 0) {
        maths(Vec::loadu(dst + lane, rest), Vec::loadu(src0 + lane, rest), src1.Load(lane, rest))
            .store(dst + lane, rest);
    }
}

template <typename Second, typename Maths>
void MapRepeats(const VectorInstruction& in, Maths maths) {
    float* dst = Data(in.dst);
    const float* src0 = Data(in.src0);
    const float* src1 = Data(in.src1);
    const int64_t dstStep = in.dst.repeatStride * kBlockLanes;
    const int64_t src0Step = in.src0.repeatStride * kBlockLanes;
    const int64_t src1Step = in.src1.repeatStride * kBlockLanes;
    const auto run = [&](auto lanes) {
        for (int64_t left = in.repeats; left > 0; --left, dst += dstStep, src0 += src0Step, src1 += src1Step) {
            MapLanes(dst, src0, Second{src1}, lanes, maths);
        }
    };
    in.lanes == kRepeatLanes ? run(std::integral_constant<int64_t, kRepeatLanes>{}) : run(in.lanes);
}

template <typename Maths>
void MapScatteredBlocks(const VectorInstruction& in, Maths maths) {
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t lane = 0; lane < in.lanes; lane += kBlockLanes) {
            MapLanes(&Lane(in.dst, repeat, lane), &Lane(in.src0, repeat, lane), Adjacent{&Lane(in.src1, repeat, lane)},
                     std::min(kBlockLanes, in.lanes - lane), maths);
        }
    }
}

template <typename Maths>
void MapBinary(const VectorInstruction& in, Maths maths) {
    if (in.counted) return MapLanes(Data(in.dst), Data(in.src0), Adjacent{Data(in.src1)}, in.lanes, maths);
    if (in.dst.blockStride != 1 || in.src0.blockStride != 1 || in.src1.blockStride > 1) {
        return MapScatteredBlocks(in, maths);
    }
    in.src1.blockStride == 1 ? MapRepeats<Adjacent>(in, maths) : MapRepeats<RepeatedBlock>(in, maths);
}

template <typename Maths>
void MapUnary(const VectorInstruction& in, Maths maths) {
    const float* src = Data(in.src0);
    MapLanes(Data(in.dst), src, Adjacent{src}, in.lanes, [maths](Vec, Vec value, Vec) { return maths(value); });
}

template <typename Maths>
void MapWithScalar(const VectorInstruction& in, Maths maths) {
    if (in.dst.type == Element::kFloat32) {
        return MapUnary(in, [maths, scalar = Vec(in.immediate.real)](Vec value) { return maths(value, scalar); });
    }
    // Unsigned, so that overflow wraps as it does on the chip.
    const auto scalar = static_cast<uint32_t>(in.immediate.integer);
    for (int64_t lane = 0; lane < in.lanes; ++lane)
        Data<uint32_t>(in.dst)[lane] = maths(Data<uint32_t>(in.src0)[lane], scalar);
}

template <typename Narrow>
void Widen(float* dst, const Narrow* src, int64_t count) {
    int64_t lane = 0;
    for (; lane + 2 * kWidth <= count; lane += 2 * kWidth) {
        const auto [low, high] = at::vec::convert_to_float<Narrow>(at::vec::Vectorized<Narrow>::loadu(src + lane));
        low.store(dst + lane);
        high.store(dst + lane + kWidth);
    }
    for (; lane < count; ++lane) dst[lane] = src[lane];
}

template <typename Narrow>
void Round(Narrow* dst, const float* src, int64_t count) {
    int64_t lane = 0;
    for (; lane + 2 * kWidth <= count; lane += 2 * kWidth) {
        at::vec::convert_from_float<Narrow>(Vec::loadu(src + lane), Vec::loadu(src + lane + kWidth)).store(dst + lane);
    }
    for (; lane < count; ++lane) dst[lane] = src[lane];
}

void Cast(const VectorInstruction& in) {
    if (in.src0.type == Element::kFloat16) return Widen(Data(in.dst), Data<c10::Half>(in.src0), in.lanes);
    if (in.src0.type == Element::kBFloat16) return Widen(Data(in.dst), Data<c10::BFloat16>(in.src0), in.lanes);
    if (in.dst.type == Element::kFloat16) return Round(Data<c10::Half>(in.dst), Data(in.src0), in.lanes);
    Round(Data<c10::BFloat16>(in.dst), Data(in.src0), in.lanes);
}

void Brcb(const VectorInstruction& in) {
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t block = 0; block < kBlocksPerRepeat; ++block) {
            std::fill_n(&Lane(in.dst, repeat, block * kBlockLanes), kBlockLanes, Lane(in.src0, repeat, block));
        }
    }
}

Vec AddNeighbours(const float* values) {
    const auto [even, odd] = at::vec::deinterleave2(Vec::loadu(values), Vec::loadu(values + kWidth));
    return even + odd;
}

// The chip adds neighbours, level by level. Doing a vector's worth of repeats together keeps every level in SIMD.
void WholeReduceSum(const VectorInstruction& in) {
    const bool whole = in.lanes == kRepeatLanes && in.src0.blockStride == 1;
    constexpr int64_t kPairs = kRepeatLanes / 2;
    for (int64_t first = 0; first < in.repeats; first += kWidth) {
        const int64_t repeats = std::min(kWidth, in.repeats - first);
        alignas(64) float sums[kWidth * kPairs];
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            float masked[kRepeatLanes];
            for (int64_t lane = 0; !whole && lane < kRepeatLanes; ++lane) {
                masked[lane] = lane < in.lanes ? Lane(in.src0, first + repeat, lane) : 0.0f;
            }
            const float* lanes = whole ? RepeatStart(in.src0, first + repeat) : masked;
            for (int64_t pair = 0; pair < kPairs; pair += kWidth) {
                AddNeighbours(lanes + 2 * pair).store(sums + repeat * kPairs + pair);
            }
        }
        for (int64_t left = kPairs / 2; left >= 1; left /= 2) {
            for (int64_t pair = 0; pair < repeats * left; pair += kWidth)
                AddNeighbours(sums + 2 * pair).store(sums + pair);
        }
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
            Data(in.dst)[(first + repeat) * in.dst.repeatStride] = sums[repeat];
        }
    }
}

void Gather(const VectorInstruction& in) {
    const uint8_t* base = in.src0.address.at + in.immediate.integer;
    for (int64_t lane = 0; lane < in.lanes; ++lane) {
        std::memcpy(Data(in.dst) + lane, base + Data<uint32_t>(in.src1)[lane], sizeof(float));
    }
}

}  // namespace

void Execute(const VectorInstruction& in) {
    if (in.lanes <= 0) return;
    switch (in.op) {
        case VectorOp::kAdd:
            return MapBinary(in, [](Vec, Vec a, Vec b) { return a + b; });
        case VectorOp::kSub:
            return MapBinary(in, [](Vec, Vec a, Vec b) { return a - b; });
        case VectorOp::kMul:
            return MapBinary(in, [](Vec, Vec a, Vec b) { return a * b; });
        case VectorOp::kDiv:
            return MapBinary(in, [](Vec, Vec a, Vec b) { return a / b; });
        case VectorOp::kMulAddDst:
            return MapBinary(in, [](Vec sum, Vec a, Vec b) { return at::vec::fmadd(a, b, sum); });
        case VectorOp::kAdds:
            return MapWithScalar(in, [](auto value, auto scalar) { return value + scalar; });
        case VectorOp::kMuls:
            return MapWithScalar(in, [](auto value, auto scalar) { return value * scalar; });
        case VectorOp::kExp:
            return MapUnary(in, [](Vec value) { return value.exp(); });
        case VectorOp::kSqrt:
            return MapUnary(in, [](Vec value) { return value.sqrt(); });
        case VectorOp::kDuplicate:
            return void(std::fill_n(Data<int32_t>(in.dst), in.lanes, in.immediate.integer));
        case VectorOp::kCast:
            return Cast(in);
        case VectorOp::kCopy:
            return void(std::memmove(Data(in.dst), Data(in.src0), in.lanes * ElementBytes(in.dst.type)));
        case VectorOp::kBrcb:
            return Brcb(in);
        case VectorOp::kWholeReduceSum:
            return WholeReduceSum(in);
        case VectorOp::kGather:
            return Gather(in);
    }
}

}  // namespace mindspeed_sim::CPU_CAPABILITY
