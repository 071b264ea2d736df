// Integer arithmetic and logic, a block at a time.
#pragma once

#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

template <typename T>
struct BlockOf {
    typedef T Type __attribute__((vector_size(kBlockBytes)));
};

// `maths` takes a block of src0, and one of src1 or of the scalar.
template <typename T, typename Maths>
C10_NOINLINE void MapBlocks(const VectorInstruction& in, Maths maths) {
    using Block = typename BlockOf<T>::Type;
    const Block scalar = Block{} + static_cast<T>(in.immediate.integer);
    const VectorOperand dst = in.dst, first = in.src0;
    const VectorOperand second = IsBinary(in.op) ? in.src1 : VectorOperand{{(uint8_t*)&scalar}, dst.type, 0, 0};
    const int64_t blocks = in.lanes * sizeof(T) / kBlockBytes, rest = in.lanes * sizeof(T) % kBlockBytes;
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        const auto at = [repeat](const VectorOperand& operand, int64_t block) {
            return operand.address.at + (repeat * operand.repeatStride + block * operand.blockStride) * kBlockBytes;
        };
        Block a, b;
        for (int64_t block = 0; block < blocks + (rest > 0); ++block) {
            std::memcpy(&a, at(first, block), kBlockBytes);
            std::memcpy(&b, at(second, block), kBlockBytes);
            maths(a, b);
            if (C10_LIKELY(block < blocks)) {
                std::memcpy(at(dst, block), &a, kBlockBytes);
            } else {
                const Block last = a;
                std::memcpy(at(dst, block), &last, rest);
            }
        }
    }
}

// Sums and products are unsigned, so that they wrap round as they do on the chip.
template <typename Signed>
void ComputeIntegersAs(const VectorInstruction& in) {
    using Unsigned = std::make_unsigned_t<Signed>;
    constexpr uint32_t kBits = 8 * sizeof(Signed);
    // A shift may be by all the bits, which takes C++ two steps.
    const uint32_t shift = std::min<uint32_t>(in.immediate.integer, kBits), most = std::min(shift, kBits - 1);
    switch (in.op) {
        case VectorOp::kAdd:
        case VectorOp::kAdds:
            return MapBlocks<Unsigned>(in, [](auto& a, auto& b) { a += b; });
        case VectorOp::kSub:
            return MapBlocks<Unsigned>(in, [](auto& a, auto& b) { a -= b; });
        case VectorOp::kMul:
        case VectorOp::kMuls:
            return MapBlocks<Unsigned>(in, [](auto& a, auto& b) { a *= b; });
        case VectorOp::kMax:
        case VectorOp::kMaxs:
        case VectorOp::kRelu:
            return MapBlocks<Signed>(in, [](auto& a, auto& b) { a = a > b ? a : b; });
        case VectorOp::kMin:
        case VectorOp::kMins:
            return MapBlocks<Signed>(in, [](auto& a, auto& b) { a = a < b ? a : b; });
        case VectorOp::kAnd:
            return MapBlocks<Unsigned>(in, [](auto& a, auto& b) { a &= b; });
        // A copy's scalar is zero.
        case VectorOp::kCopy:
        case VectorOp::kOr:
            return MapBlocks<Unsigned>(in, [](auto& a, auto& b) { a |= b; });
        case VectorOp::kNot:
            return MapBlocks<Unsigned>(in, [](auto& a, auto&) { a = ~a; });
        case VectorOp::kShiftLeft: {
            const Unsigned kept = IsUnsigned(in.dst.type) ? 0 : Unsigned{1} << (kBits - 1), moved = ~kept;
            return MapBlocks<Unsigned>(in,
                                       [=](auto& a, auto&) { a = (a & kept) | (a << most << (shift - most) & moved); });
        }
        default:
            if (IsUnsigned(in.dst.type))
                return MapBlocks<Unsigned>(in, [=](auto& a, auto&) { a = a >> most >> (shift - most); });
            return MapBlocks<Signed>(in, [=](auto& a, auto&) { a >>= most; });
    }
}

void ComputeIntegers(const VectorInstruction& in) {
    ElementBytes(in.dst.type) == 2 ? ComputeIntegersAs<int16_t>(in) : ComputeIntegersAs<int32_t>(in);
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
