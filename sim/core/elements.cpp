#include "elements.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>

#include "ascendc/vector/cast.h"
#include "footprint.h"

namespace mindspeed_sim {
namespace {

using AscendC::ReduceOrder;
using AscendC::RoundMode;
// Holds every value of every element type.
using Exact = long double;

template <typename To, typename From>
To Reinterpreted(From value) {
    To result;
    std::memcpy(&result, &value, sizeof(To));
    return result;
}

Exact Whole(Exact value, RoundMode mode) {
    switch (mode) {
        case RoundMode::CAST_FLOOR:
            return std::floor(value);
        case RoundMode::CAST_CEIL:
            return std::ceil(value);
        case RoundMode::CAST_ROUND:
            return std::round(value);
        case RoundMode::CAST_TRUNC:
            return std::trunc(value);
        case RoundMode::CAST_ODD:
            return std::fmod(std::floor(value), 2) != 0 ? std::floor(value) : std::ceil(value);
        default:
            return std::rint(value);
    }
}

// The bits of a float type that has `fraction` of them after the point, and `exponent` in its exponent.
uint32_t Encode(Exact value, int exponent, int fraction, RoundMode mode) {
    const uint32_t sign = uint32_t{std::signbit(value)} << (exponent + fraction);
    const uint32_t infinity = ((1u << exponent) - 1) << fraction;
    if (!std::isfinite(value)) return sign | infinity | uint32_t{std::isnan(value)} << (fraction - 1);
    const int least = 2 - (1 << (exponent - 1));
    const int power = value == 0 ? least : std::max(std::ilogb(value), least);
    // A carry out of the fraction raises the exponent, as it should.
    const auto steps = static_cast<uint64_t>(std::abs(Whole(std::ldexp(value, fraction - power), mode)));
    const uint64_t size = (static_cast<uint64_t>(power - least) << fraction) + steps;
    const bool inwards = mode == RoundMode::CAST_TRUNC || mode == RoundMode::CAST_ODD ||
                         mode == (sign ? RoundMode::CAST_CEIL : RoundMode::CAST_FLOOR);
    return sign | std::min<uint64_t>(size, infinity - inwards);
}

Exact Read(const VectorOperand& operand, int64_t bit) {
    const int width = ElementBits(operand.type);
    uint64_t bits = 0;
    std::memcpy(&bits, operand.address.at + bit / 8, (width + 7) / 8);
    if (operand.type == Element::kFloat32) return Reinterpreted<float>(bits);
    if (operand.type == Element::kFloat16) return HalfValue(bits);
    if (operand.type == Element::kBFloat16) return Reinterpreted<float>(bits << 16);
    if (IsUnsigned(operand.type)) return bits;
    return static_cast<int64_t>(bits >> bit % 8 << (64 - width)) >> (64 - width);
}

void Write(const VectorOperand& operand, int64_t bit, Exact value, RoundMode mode) {
    const int width = ElementBits(operand.type);
    uint8_t* at = operand.address.at + bit / 8;
    uint64_t bits;
    if (IsInteger(operand.type)) {
        const Exact past = std::ldexp(1.0L, width - !IsUnsigned(operand.type));
        const Exact least = IsUnsigned(operand.type) ? 0 : -past;
        bits = std::isnan(value) ? 0 : static_cast<int64_t>(std::clamp(Whole(value, mode), least, past - 1));
    } else {
        const int exponent = operand.type == Element::kFloat16 ? 5 : 8;
        bits = Encode(value, exponent, width - 1 - exponent, mode);
    }
    if (width == 4) bits = (*at & ~(15 << bit % 8)) | (bits & 15) << bit % 8;
    std::memcpy(at, &bits, (width + 7) / 8);
}

struct Reduced {
    float value;
    uint32_t index;
};

// Of the lanes from `first` on that the mask leaves in. The first always is.
Reduced Reduce(const VectorInstruction& in, int64_t repeat, int64_t first, int64_t count) {
    if (count == 1) return {static_cast<float>(Read(in.src0, BitOf(in.src0, repeat, first))), uint32_t(first)};
    const Reduced a = Reduce(in, repeat, first, count / 2);
    if (first + count / 2 >= in.lanes) return a;
    const Reduced b = Reduce(in, repeat, first + count / 2, count / 2);
    if (IsSum(in.op)) return {in.dst.type == Element::kFloat16 ? float{half(a.value + b.value)} : a.value + b.value, 0};
    const bool above = b.value > a.value || (b.value == a.value && std::signbit(a.value) > std::signbit(b.value));
    const bool below = b.value < a.value || (b.value == a.value && std::signbit(a.value) < std::signbit(b.value));
    const bool largest = in.op == VectorOp::kWholeReduceMax || in.op == VectorOp::kBlockReduceMax;
    return (largest ? above : below) || std::isnan(b.value) > std::isnan(a.value) ? b : a;
}

}  // namespace

uint16_t HalfBits(float value) {
    return Encode(value, 5, 10, RoundMode::CAST_RINT);
}

float HalfValue(uint16_t bits) {
    const uint32_t sign = uint32_t{bits} >> 15 << 31, size = (bits & 0x7FFFu) << 13;
    if (size >= 0x7C00u << 13) return Reinterpreted<float>(sign | size | 0x7F800000);
    return Reinterpreted<float>(sign | size) * 0x1p112f;
}

void RefuseCastMode(const VectorInstruction& cast, uint8_t modes) {
    constexpr const char* kTypes[] = {"float",  "half", "bf16",  "int32", "uint32", "int16",
                                      "uint16", "int8", "uint8", "int64", "int4"};
    const std::string pair = std::string(kTypes[int(cast.src0.type)]) + " to " + kTypes[int(cast.dst.type)];
    const bool widens = ElementBits(cast.dst.type) > ElementBits(cast.src0.type);
    const std::string why = modes == 1       ? (widens ? "widening" : pair) + " takes CAST_NONE"
                            : cast.mode == 0 ? pair + " needs a rounding mode"
                                             : pair + " has no CAST_ODD";
    Fault(("Cast: illegal cast mode: " + why).c_str(), cast.site);
}

void CastEachLane(const VectorInstruction& in) {
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t lane = 0; lane < in.lanes; ++lane)
            Write(in.dst, BitOf(in.dst, repeat, lane), Read(in.src0, BitOf(in.src0, repeat, lane)), RoundMode{in.mode});
    }
}

void JoinEachLane(Atomic atomic, uint8_t* dst, uint8_t* src, int64_t lanes) {
    const auto add = [=](auto type) {
        auto* sums = reinterpret_cast<decltype(type)*>(dst);
        std::transform(sums, sums + lanes, reinterpret_cast<decltype(sums)>(src), sums, std::plus());
    };
    // An integer wraps round.
    if (atomic.op == Atomic::Op::kAdd && ElementBytes(atomic.type) == 4)
        return IsInteger(atomic.type) ? add(uint32_t{}) : add(float{});
    const VectorOperand to{{dst}, atomic.type}, from{{src}, atomic.type};
    for (int64_t bit = 0; bit < lanes * ElementBits(atomic.type); bit += ElementBits(atomic.type)) {
        const Exact a = Read(to, bit), b = Read(from, bit);
        const bool replaces = std::isnan(b) || (atomic.op == Atomic::Op::kMax ? b > a : b < a);
        Write(to, bit, atomic.op == Atomic::Op::kAdd ? a + b : replaces ? b : a, RoundMode::CAST_RINT);
    }
}

void ReduceEachLane(const VectorInstruction& in) {
    const Footprint dst = FootprintsOf(in).dst;
    const int64_t group = ReducedLanes(in), bytes = ElementBytes(in.dst.type);
    const ReduceOrder order{in.mode};
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t first = 0; first < in.lanes; first += group) {
            const Reduced result = Reduce(in, repeat, first, group);
            uint8_t* at = dst.At(repeat, first / group * bytes);
            if (order == ReduceOrder::ORDER_ONLY_INDEX) {
                std::memcpy(at, &result.index, sizeof(result.index));
                continue;
            }
            const bool indexFirst = order == ReduceOrder::ORDER_INDEX_VALUE;
            Write({{at + indexFirst * bytes}, in.dst.type}, 0, result.value, RoundMode::CAST_RINT);
            if (order != ReduceOrder::ORDER_ONLY_VALUE) std::memcpy(at + !indexFirst * bytes, &result.index, bytes);
        }
    }
}

}  // namespace mindspeed_sim
