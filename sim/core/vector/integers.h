// Integer arithmetic and logic.
#pragma once

#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

template <typename T, size_t bytes>
struct Lanes {
    typedef T Type __attribute__((vector_size(bytes)));

    template <typename Maths>
    C10_ALWAYS_INLINE static void Map(uint8_t* dst, const uint8_t* first, const uint8_t* second, Maths maths) {
        Type a, b;
        std::memcpy(&a, first, bytes);
        std::memcpy(&b, second, bytes);
        maths(a, b);
        std::memcpy(dst, &a, bytes);
    }
};

// `maths` takes some lanes of src0, and as many of src1 or of the scalar.
template <typename T, typename Maths>
C10_NOINLINE void MapBlocks(const VectorInstruction& in, Prefetcher& prefetcher, Maths maths) {
    alignas(64) T scalars[kRepeatBytes / sizeof(T)];
    std::fill(std::begin(scalars), std::end(scalars), static_cast<T>(in.immediate.integer));
    const bool binary = IsBinary(in.op);
    const VectorOperand dst = in.dst, first = in.src0;
    const VectorOperand second = binary ? in.src1 : VectorOperand{{(uint8_t*)scalars}, dst.type, 0, 0};
    const bool adjacent = dst.blockStride == 1 && first.blockStride == 1 && second.blockStride == binary;
    const int64_t blocks = in.lanes * sizeof(T) / kBlockBytes, rest = in.lanes * sizeof(T) % kBlockBytes;
    const int64_t wholeRepeats = adjacent ? blocks / kBlocksPerRepeat : 0, repeats = in.repeats;
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
        const auto at = [repeat](const VectorOperand& operand, int64_t block) {
            return operand.address.at + (repeat * operand.repeatStride + block * operand.blockStride) * kBlockBytes;
        };
        uint8_t *to = at(dst, 0), *a = at(first, 0), *b = at(second, 0);
        ForEachRepeat(wholeRepeats, prefetcher, [&](int64_t) {
            for (uint32_t byte = 0; byte < kRepeatBytes; byte += sizeof(Vec))
                Lanes<T, sizeof(Vec)>::Map(to + byte, a + byte, b + byte, maths);
            to += kRepeatBytes, a += kRepeatBytes, b += binary * kRepeatBytes;
        });
        for (int64_t block = wholeRepeats * kBlocksPerRepeat; block < blocks; ++block)
            Lanes<T, kBlockBytes>::Map(at(dst, block), at(first, block), at(second, block), maths);
        if (rest == 0) continue;
        uint8_t last[kBlockBytes];
        Lanes<T, kBlockBytes>::Map(last, at(first, blocks), at(second, blocks), maths);
        std::memcpy(at(dst, blocks), last, rest);
    }
}

// Sums and products are unsigned, so that they wrap round as they do on the chip.
template <typename Signed>
C10_NOINLINE void ComputeIntegersAs(const VectorInstruction& in, Prefetcher& prefetcher) {
    using Unsigned = std::make_unsigned_t<Signed>;
    constexpr uint32_t kBits = 8 * sizeof(Signed);
    // A shift may be by all the bits, which takes C++ two steps.
    const uint32_t shift = std::min<uint32_t>(in.immediate.integer, kBits), most = std::min(shift, kBits - 1);
    switch (in.op) {
        case VectorOp::kAdd:
        case VectorOp::kAdds:
            return MapBlocks<Unsigned>(in, prefetcher, [](auto& a, auto& b) { a += b; });
        case VectorOp::kSub:
            return MapBlocks<Unsigned>(in, prefetcher, [](auto& a, auto& b) { a -= b; });
        case VectorOp::kMul:
        case VectorOp::kMuls:
            return MapBlocks<Unsigned>(in, prefetcher, [](auto& a, auto& b) { a *= b; });
        case VectorOp::kMax:
        case VectorOp::kMaxs:
        case VectorOp::kRelu:
            return MapBlocks<Signed>(in, prefetcher, [](auto& a, auto& b) { a = a > b ? a : b; });
        case VectorOp::kMin:
        case VectorOp::kMins:
            return MapBlocks<Signed>(in, prefetcher, [](auto& a, auto& b) { a = a < b ? a : b; });
        case VectorOp::kAnd:
            return MapBlocks<Unsigned>(in, prefetcher, [](auto& a, auto& b) { a &= b; });
        // A copy's scalar is zero.
        case VectorOp::kCopy:
        case VectorOp::kOr:
            return MapBlocks<Unsigned>(in, prefetcher, [](auto& a, auto& b) { a |= b; });
        // This one is for halves.
        case VectorOp::kAbs:
            return MapBlocks<Unsigned>(in, prefetcher, [](auto& a, auto&) { a = a << 1 >> 1; });
        case VectorOp::kNot:
            return MapBlocks<Unsigned>(in, prefetcher, [](auto& a, auto&) { a = ~a; });
        case VectorOp::kShiftLeft: {
            const Unsigned kept = IsUnsigned(in.dst.type) ? 0 : Unsigned{1} << (kBits - 1), moved = ~kept;
            return MapBlocks<Unsigned>(in, prefetcher,
                                       [=](auto& a, auto&) { a = (a & kept) | (a << most << (shift - most) & moved); });
        }
        default:
            if (IsUnsigned(in.dst.type))
                return MapBlocks<Unsigned>(in, prefetcher, [=](auto& a, auto&) { a = a >> most >> (shift - most); });
            return MapBlocks<Signed>(in, prefetcher, [=](auto& a, auto&) { a >>= most; });
    }
}

void ComputeIntegers(const VectorInstruction& in, Prefetcher& prefetcher) {
    ElementBytes(in.dst.type) == 2 ? ComputeIntegersAs<int16_t>(in, prefetcher)
                                   : ComputeIntegersAs<int32_t>(in, prefetcher);
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
