// What each vector instruction computes. CPU_CAPABILITY names the instruction set of this build of the file.
#include "vector_unit.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/util/bit_cast.h>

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

// Calls `body` once a repeat, and prefetches between the calls.
template <typename Body>
C10_ALWAYS_INLINE void ForEachRepeat(int64_t repeats, Prefetcher& prefetcher, Body body) {
    Prefetcher::Burst burst = prefetcher.current;
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
        prefetcher.Step(burst);
        body(repeat);
    }
    prefetcher.current = burst;
}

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
C10_NOINLINE void Map(const VectorInstruction& in, const VectorOperand& second, Prefetcher& prefetcher, Maths maths) {
    float* dst = Data(in.dst);
    const float* src0 = Data(in.src0);
    const float* src1 = Data(second);
    const int64_t dstStep = in.dst.repeatStride * kBlockLanes;
    const int64_t src0Step = in.src0.repeatStride * kBlockLanes;
    const int64_t src1Step = second.repeatStride * kBlockLanes;
    const auto advance = [&] { dst += dstStep, src0 += src0Step, src1 += src1Step; };
    const int64_t wholeRepeats = in.counted ? in.lanes / kRepeatLanes : in.lanes == kRepeatLanes ? in.repeats : 0;
    ForEachRepeat(wholeRepeats, prefetcher, [&](int64_t) {
        MapRepeat<Second>(dst, src0, src1, maths);
        advance();
    });
    if (const int64_t lanes = in.lanes % kRepeatLanes; lanes > 0) {
        for (int64_t repeat = 0; repeat < in.repeats; ++repeat, advance())
            MapSomeLanes<Second>(dst, src0, src1, lanes, maths);
    }
}

template <typename Maths>
void MapBinary(const VectorInstruction& in, Prefetcher& prefetcher, Maths maths) {
    if (in.dst.blockStride == 1 && in.src0.blockStride == 1 && in.src1.blockStride <= 1) {
        return in.src1.blockStride == 1 ? Map<Adjacent>(in, in.src1, prefetcher, maths)
                                        : Map<RepeatedBlock>(in, in.src1, prefetcher, maths);
    }
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t lane = 0; lane < in.lanes; lane += kBlockLanes) {
            MapSomeLanes<Adjacent>(&Lane(in.dst, repeat, lane), &Lane(in.src0, repeat, lane),
                                   &Lane(in.src1, repeat, lane), std::min(kBlockLanes, in.lanes - lane), maths);
        }
    }
}

template <typename Maths>
void MapUnary(const VectorInstruction& in, Prefetcher& prefetcher, Maths maths) {
    Map<Adjacent>(in, in.src0, prefetcher, [maths](Vec, Vec value, Vec) { return maths(value); });
}

template <typename Maths>
void MapWithScalar(const VectorInstruction& in, Prefetcher& prefetcher, Maths maths) {
    if (in.dst.type == Element::kFloat32) {
        return MapUnary(in, prefetcher,
                        [maths, scalar = Vec(in.immediate.real)](Vec value) { return maths(value, scalar); });
    }
    // Unsigned, so that overflow wraps as it does on the chip.
    const auto scalar = static_cast<uint32_t>(in.immediate.integer);
    for (int64_t lane = 0; lane < in.lanes; ++lane)
        Data<uint32_t>(in.dst)[lane] = maths(Data<uint32_t>(in.src0)[lane], scalar);
}

// exp_u20 is inline and twice as fast, but clamps its argument, which loses NaN, overflow and subnormal results.
C10_ALWAYS_INLINE Vec Exp(Vec value) {
    const Vec ordinary = value.abs() < Vec(80.0f);
    return C10_LIKELY(ordinary.zero_mask() == 0) ? value.exp_u20()
                                                 : Vec::blendv(value.exp(), value.exp_u20(), ordinary);
}

// The manual says only that the chip's Rsqrt and Reciprocal miss four digits. This keeps ten bits.
Vec Coarse(Vec value) {
    return value & Vec(c10::bit_cast<float>(~uint32_t{0} << 13));
}

void AddHalves(const VectorInstruction& in) {
    const auto add = [](auto a, auto b) { return a + b; };
    at::vec::map2(add, Data<c10::Half>(in.dst), Data<c10::Half>(in.src0), Data<c10::Half>(in.src1), in.lanes);
}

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

void Cast(const VectorInstruction& in, Prefetcher& prefetcher) {
    using c10::BFloat16;
    using c10::Half;
    if (in.src0.type == Element::kFloat16) return Widen(Data(in.dst), Data<Half>(in.src0), in.lanes, prefetcher);
    if (in.src0.type == Element::kBFloat16) return Widen(Data(in.dst), Data<BFloat16>(in.src0), in.lanes, prefetcher);
    if (in.dst.type == Element::kFloat16) return Round(Data<Half>(in.dst), Data(in.src0), in.lanes, prefetcher);
    Round(Data<BFloat16>(in.dst), Data(in.src0), in.lanes, prefetcher);
}

void Brcb(const VectorInstruction& in) {
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t block = 0; block < kBlocksPerRepeat; ++block) {
            std::fill_n(&Lane(in.dst, repeat, block * kBlockLanes), kBlockLanes, float{Lane(in.src0, repeat, block)});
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

void Compute(const VectorInstruction& in, Prefetcher& prefetcher) {
    if (in.lanes <= 0) return;
    switch (in.op) {
        case VectorOp::kAdd:
            if (in.dst.type == Element::kFloat16) return AddHalves(in);
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return a + b; });
        case VectorOp::kSub:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return a - b; });
        case VectorOp::kMul:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return a * b; });
        case VectorOp::kDiv:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return a / b; });
        case VectorOp::kMulAddDst:
            return MapBinary(in, prefetcher, [](Vec sum, Vec a, Vec b) { return at::vec::fmadd(a, b, sum); });
        case VectorOp::kAdds:
            return MapWithScalar(in, prefetcher, [](auto value, auto scalar) { return value + scalar; });
        case VectorOp::kMuls:
            return MapWithScalar(in, prefetcher, [](auto value, auto scalar) { return value * scalar; });
        case VectorOp::kExp:
            return MapUnary(in, prefetcher, [](Vec value) { return Exp(value); });
        case VectorOp::kSqrt:
            return MapUnary(in, prefetcher, [](Vec value) { return value.sqrt(); });
        case VectorOp::kRsqrt:
            return MapUnary(in, prefetcher, [](Vec value) { return Coarse(value.rsqrt()); });
        case VectorOp::kReciprocal:
            return MapUnary(in, prefetcher, [](Vec value) { return Coarse(value.reciprocal()); });
        case VectorOp::kDuplicate:
            return void(std::fill_n(Data<int32_t>(in.dst), in.lanes, int32_t{in.immediate.integer}));
        case VectorOp::kCast:
            return Cast(in, prefetcher);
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

// glibc's memcpy uses `rep movsb` at these sizes, which is slower on some CPUs and cannot prefetch for us.
void Copy(const CopyInstruction& copy, Prefetcher& prefetcher) {
    constexpr uint32_t kStep = kRepeatLanes * sizeof(float);
    for (int64_t burst = 0; burst < copy.bursts; ++burst) {
        uint8_t* local = copy.local.at + burst * copy.localPitch;
        uint8_t* global = copy.global + burst * copy.globalPitch;
        uint8_t* dst = copy.pipe == Pipe::kMte2 ? local : global;
        const uint8_t* src = copy.pipe == Pipe::kMte2 ? global : local;
        ForEachRepeat(copy.bytes / kStep, prefetcher, [&](int64_t) {
            for (uint32_t done = 0; done < kStep; done += sizeof(Vec), src += sizeof(Vec), dst += sizeof(Vec)) {
                std::memcpy(dst, src, sizeof(Vec));
            }
        });
        if (copy.bytes % kStep != 0) std::memcpy(dst, src, copy.bytes % kStep);
    }
    prefetcher.ExpectAfter(copy);
}

}  // namespace

const VectorUnit kUnit{Compute, Copy};

}  // namespace mindspeed_sim::CPU_CAPABILITY
