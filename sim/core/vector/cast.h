// Conversions, and the arithmetic on halves, which is that of floats between two of them.
#pragma once

#include "../elements.h"
#include "../footprint.h"
#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

using AscendC::RoundMode;

template <typename Narrow>
C10_ALWAYS_INLINE void WidenRepeat(float* dst, const Narrow* src) {
    for (int64_t lane = 0; lane < kRepeatLanes; lane += 2 * kWidth) {
        const auto [low, high] = at::vec::convert_to_float<Narrow>(at::vec::Vectorized<Narrow>::loadu(src + lane));
        low.store(dst + lane);
        high.store(dst + lane + kWidth);
    }
}

template <typename Narrow>
C10_ALWAYS_INLINE void RoundRepeat(Narrow* dst, const float* src) {
    for (int64_t lane = 0; lane < kRepeatLanes; lane += 2 * kWidth)
        at::vec::convert_from_float<Narrow>(Vec::loadu(src + lane), Vec::loadu(src + lane + kWidth)).store(dst + lane);
}

template <typename Narrow>
void Widen(float* dst, const Narrow* src, int64_t count, Prefetcher& prefetcher) {
    ForEachRepeat(count / kRepeatLanes, prefetcher, [&](int64_t) {
        WidenRepeat(dst, src);
        src += kRepeatLanes, dst += kRepeatLanes;
    });
    std::copy_n(src, count % kRepeatLanes, dst);
}

template <typename Narrow>
void Round(Narrow* dst, const float* src, int64_t count, Prefetcher& prefetcher) {
    ForEachRepeat(count / kRepeatLanes, prefetcher, [&](int64_t) {
        RoundRepeat(dst, src);
        src += kRepeatLanes, dst += kRepeatLanes;
    });
    std::copy_n(src, count % kRepeatLanes, dst);
}

// Leaves int32s in place of whole floats. No float equals the largest, whose last seven bits are set apart.
C10_ALWAYS_INLINE Vec Saturated(Vec x, Element type) {
    using Integers = at::vec::Vectorized<int32_t>;
    const float past = uint64_t{1} << (ElementBits(type) - !IsUnsigned(type));
    const Vec least(IsUnsigned(type) ? 0 : -past), most(std::min(past - 1, 0x1.fffffep30f));
    const Integers kept = at::vec::convert_to_int_of_same_size(at::vec::clamp(x & (x == x), least, most));
    if (ElementBits(type) < 32) return at::vec::cast<float>(kept);
    return at::vec::cast<float>(kept | (at::vec::cast<int32_t>(x >= Vec(past)) & Integers(127)));
}

// A half keeps all but the last 13 bits of a float, or steps of 2^-24 if it is subnormal. What is cut off sets the last
// bit that stays, so rounding the result again changes nothing.
C10_ALWAYS_INLINE Vec CutToOddHalf(Vec x) {
#if defined(CPU_CAPABILITY_AVX512)
    const __m256i cut = _mm512_cvtps_ph(x, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
    const __mmask16 inexact = _mm512_cmp_ps_mask(_mm512_cvtph_ps(cut), x, _CMP_NEQ_OQ);
    return _mm512_cvtph_ps(_mm256_mask_mov_epi16(cut, inexact, cut | _mm256_set1_epi16(1)));
#else
    using Bits = at::vec::Vectorized<int32_t>;
    const Vec size = x.abs();
    const Bits bits = at::vec::cast<int32_t>(size), tail(0x1FFF);
    const Vec normal = at::vec::cast<float>((bits | ((bits & tail) + tail)) & Bits(~0x1FFF));
    const Vec pairs = size * Vec(0x1p23f), subnormal = (pairs.floor() + pairs.ceil()) * Vec(0x1p-24f);
    const Vec finite = Vec::blendv(at::vec::clamp_max(normal, Vec(65504.0f)), subnormal, size < Vec(0x1p-14f));
    return Vec::blendv(x, finite | (x & Vec(-0.0f)), size < Vec(INFINITY));
#endif
}

template <typename To, typename From>
C10_NOINLINE void Convert(const VectorInstruction& in, Prefetcher& prefetcher) {
    ForEachRun(in, [&](int64_t repeat, int64_t lane, int64_t count) {
        To* dst = &Lane<To>(in.dst, repeat, lane);
        const From* src = &Lane<From>(in.src0, repeat, lane);
        if constexpr (std::is_integral_v<From>) {
            std::copy_n(src, count, dst);
        } else if constexpr (std::is_same_v<To, float>) {
            Widen(dst, src, count, prefetcher);
        } else {
            Round(dst, src, count, prefetcher);
        }
    });
}

// Some lanes of one repeat, as floats in a row.
class Staged {
public:
    static constexpr int64_t kLanes = 1024;

    alignas(64) float values[kLanes];

    VectorOperand Operand() { return {{reinterpret_cast<uint8_t*>(values)}}; }

    C10_NOINLINE void Load(const VectorOperand& from, int64_t repeat, int64_t lane, int64_t count,
                           Prefetcher& prefetcher) {
        const uint8_t* src = from.address.at + BitOf(from, repeat, lane) / 8;
        alignas(64) uint8_t packed[kRepeatBytes];
        if (from.blockStride != 1) {
            for (int64_t byte = 0; byte < count * ElementBytes(from.type); byte += kBlockBytes)
                std::memcpy(packed + byte, src + byte * from.blockStride, kBlockBytes);
            src = packed;
        }
        switch (from.type) {
            case Element::kFloat16:
                return Widen(values, reinterpret_cast<const c10::Half*>(src), count, prefetcher);
            case Element::kBFloat16:
                return Widen(values, reinterpret_cast<const c10::BFloat16*>(src), count, prefetcher);
            case Element::kInt32:
                return void(std::copy_n(reinterpret_cast<const int32_t*>(src), count, values));
            case Element::kInt16:
                return void(std::copy_n(reinterpret_cast<const int16_t*>(src), count, values));
            case Element::kInt8:
                return void(std::copy_n(reinterpret_cast<const int8_t*>(src), count, values));
            case Element::kUInt8:
                return void(std::copy_n(src, count, values));
            default:
                std::memcpy(values, src, count * sizeof(float));
        }
    }

    // For an integer type, the values must be whole.
    C10_NOINLINE void Store(const VectorOperand& to, int64_t repeat, int64_t lane, int64_t count,
                            Prefetcher& prefetcher) {
        uint8_t* const start = to.address.at + BitOf(to, repeat, lane) / 8;
        alignas(64) uint8_t packed[kRepeatBytes];
        uint8_t* dst = to.blockStride == 1 ? start : packed;
        const int64_t bytes = count * ElementBytes(to.type);
        const Element type = to.type;
        for (float* at = values; IsInteger(type) && at < values + count; at += kWidth)
            Saturated(Vec::loadu(at), type).store(at);
        const auto* integers = reinterpret_cast<const int32_t*>(values);
        if (to.type == Element::kFloat16) {
            Round(reinterpret_cast<c10::Half*>(dst), values, count, prefetcher);
        } else if (bytes == count) {
            std::copy_n(integers, count, dst);
        } else if (bytes == 2 * count) {
            std::copy_n(integers, count, reinterpret_cast<int16_t*>(dst));
        } else {
            std::memcpy(dst, values, bytes);
        }
        for (int64_t byte = 0; dst == packed && byte < bytes; byte += kBlockBytes)
            std::memcpy(start + byte * to.blockStride, packed + byte, std::min<int64_t>(kBlockBytes, bytes - byte));
    }

    // Adding zero turns -0 into +0, as the chip does.
    void MakeWhole(int64_t count, RoundMode mode) {
        for (float* at = values; at < values + count; at += kWidth) {
            const Vec x = Vec::loadu(at);
            const Vec whole = mode == RoundMode::CAST_FLOOR   ? x.floor()
                              : mode == RoundMode::CAST_CEIL  ? x.ceil()
                              : mode == RoundMode::CAST_TRUNC ? x.trunc()
                              : mode == RoundMode::CAST_ROUND ? (x + (Vec(0x1.fffffep-2f) | (x & Vec(-0.0f)))).trunc()
                                                              : x.round();
            (whole + Vec(0.0f)).store(at);
        }
    }

    void MakeOddHalves(int64_t count) {
        for (float* at = values; at < values + count; at += kWidth) CutToOddHalf(Vec::loadu(at)).store(at);
    }

    void MakeHalves(int64_t count, Prefetcher& prefetcher) {
        c10::Half halves[kLanes];
        Round(halves, values, count, prefetcher);
        Widen(values, halves, count, prefetcher);
    }
};

// Calls visit(repeat, firstLane, count) for pieces of at most `most` lanes.
template <typename Visit>
void ForEachPiece(const VectorInstruction& in, int64_t most, Visit visit) {
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t lane = 0; lane < in.lanes; lane += most) visit(repeat, lane, std::min(most, in.lanes - lane));
    }
}

bool IsOddToHalf(const VectorInstruction& in) {
    return RoundMode{in.mode} == RoundMode::CAST_ODD && in.src0.type == Element::kFloat32 &&
           in.dst.type == Element::kFloat16;
}

C10_NOINLINE void CastThroughFloat(const VectorInstruction& in, Prefetcher& prefetcher) {
    Staged staged;
    ForEachPiece(in, in.counted ? Staged::kLanes : LanesPerRepeat(in),
                 [&](int64_t repeat, int64_t lane, int64_t count) {
                     staged.Load(in.src0, repeat, lane, count, prefetcher);
                     if (IsOddToHalf(in)) {
                         staged.MakeOddHalves(count);
                     } else if (!IsInteger(in.src0.type)) {
                         staged.MakeWhole(count, RoundMode{in.mode});
                     }
                     staged.Store(in.dst, repeat, lane, count, prefetcher);
                 });
}

// The common cases of that in one pass, for adjacent lanes. `adjust` works on floats, and leaves what To can take.
template <typename To, typename From, typename Adjust>
C10_NOINLINE void CastRepeats(const VectorInstruction& in, Prefetcher& prefetcher, Adjust adjust) {
    To* dst = Data<To>(in.dst);
    const From* src = Data<From>(in.src0);
    ForEachRepeat(in.lanes / kRepeatLanes, prefetcher, [&](int64_t) {
        alignas(64) float values[kRepeatLanes];
        if constexpr (std::is_same_v<From, c10::Half>) {
            WidenRepeat(values, src);
        } else {
#pragma GCC unroll 1
            for (int64_t lane = 0; lane < kRepeatLanes; ++lane) values[lane] = src[lane];
        }
        for (float* at = values; at < values + kRepeatLanes; at += kWidth) adjust(Vec::loadu(at)).store(at);
        if constexpr (std::is_same_v<To, c10::Half>) {
            RoundRepeat(dst, values);
        } else {
            To narrow[kRepeatLanes];
            std::copy_n(reinterpret_cast<const int32_t*>(values), kRepeatLanes, narrow);
            std::memcpy(dst, narrow, sizeof(narrow));
        }
        src += kRepeatLanes, dst += kRepeatLanes;
    });
}

void Cast(const VectorInstruction& in, Prefetcher& prefetcher) {
    const Element to = in.dst.type, from = in.src0.type;
    const bool nearest = RoundMode{in.mode} <= RoundMode::CAST_RINT;
    if (to == Element::kFloat32) {
        if (from == Element::kFloat16) return Convert<float, c10::Half>(in, prefetcher);
        if (from == Element::kBFloat16) return Convert<float, c10::BFloat16>(in, prefetcher);
        if (from == Element::kInt32 && nearest) return Convert<float, int32_t>(in, prefetcher);
        if (from == Element::kInt64 && nearest && in.counted) return Convert<float, int64_t>(in, prefetcher);
    } else if (from == Element::kFloat32 && nearest) {
        if (to == Element::kFloat16) return Convert<c10::Half, float>(in, prefetcher);
        if (to == Element::kBFloat16) return Convert<c10::BFloat16, float>(in, prefetcher);
    }
    if (in.counted && in.lanes % kRepeatLanes == 0) {
        using c10::Half;
        constexpr auto kSame = [](Vec x) { return x; };
        if (IsOddToHalf(in)) return CastRepeats<Half, float>(in, prefetcher, [](Vec x) { return CutToOddHalf(x); });
        if (nearest && to == Element::kFloat16) {
            if (from == Element::kInt8) return CastRepeats<Half, int8_t>(in, prefetcher, kSame);
            if (from == Element::kUInt8) return CastRepeats<Half, uint8_t>(in, prefetcher, kSame);
            if (from == Element::kInt16) return CastRepeats<Half, int16_t>(in, prefetcher, kSame);
        }
        if (nearest && to == Element::kInt8 && from == Element::kFloat16)
            return CastRepeats<int8_t, Half>(in, prefetcher,
                                             [](Vec x) { return Saturated(x.round(), Element::kInt8); });
    }
    const bool stages =
        std::max(to, from) < Element::kInt64 && (IsInteger(to) || to == from || nearest || IsOddToHalf(in));
    stages ? CastThroughFloat(in, prefetcher) : CastEachLane(in);
}

// A float has enough bits that a sum, product, quotient or root of halves comes out as if rounded once.
C10_NOINLINE void ComputeHalves(const VectorInstruction& halves, Prefetcher& prefetcher,
                                decltype(VectorUnit::compute) compute) {
    VectorInstruction in = halves;
    // Select must keep every bit, and widening would quiet a signalling NaN.
    if (IsSelect(in.op)) in.dst.type = in.src0.type = in.src1.type = Element::kInt16;
    Staged result, first, second;
    const int64_t most = in.counted && !ReusesBits(in) ? Staged::kLanes : LanesPerRepeat(in);
    ForEachPiece(in, most, [&](int64_t repeat, int64_t lane, int64_t count) {
        VectorInstruction wide{in.op,        true,    count,  1, result.Operand(), first.Operand(), second.Operand(),
                               in.immediate, in.site, in.mode};
        const int64_t bitsDone = BitIndex(in, repeat, lane) / 8;
        if (IsCompare(in.op)) wide.dst.address.at = in.dst.address.at + bitsDone;
        if (IsSelect(in.op))
            wide.bits.at = in.bits.at + bitsDone, wide.mode = uint8_t(AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE);
        first.Load(in.src0, repeat, lane, count, prefetcher);
        if (IsBinary(in.op)) second.Load(in.src1, repeat, lane, count, prefetcher);
        if (ReadsDestination(in.op)) result.Load(in.dst, repeat, lane, count, prefetcher);
        if (ReadsDestination(in.op) && in.dst.type == Element::kFloat16) {
            // The product is a half too.
            VectorInstruction product = wide;
            product.op = in.op == VectorOp::kAxpy ? VectorOp::kMuls : VectorOp::kMul;
            product.dst = first.Operand();
            compute(product, prefetcher);
            first.MakeHalves(count, prefetcher);
            wide.op = VectorOp::kAdd, wide.src1 = result.Operand();
        }
        compute(wide, prefetcher);
        if (!IsCompare(in.op)) result.Store(in.dst, repeat, lane, count, prefetcher);
    });
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
