// The vector unit's calls. Each refuses at compile time the element types that sim/ or the A2 chip lacks.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ascendc/tensor.h"
#include "sim/vector_instruction.h"

namespace AscendC {

enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT };

struct BinaryRepeatParams {
    BinaryRepeatParams() = default;
    BinaryRepeatParams(mindspeed_sim::Field dstBlk, mindspeed_sim::Field src0Blk, mindspeed_sim::Field src1Blk,
                       mindspeed_sim::Field dstRep, mindspeed_sim::Field src0Rep, mindspeed_sim::Field src1Rep)
        : dstBlkStride(dstBlk),
          src0BlkStride(src0Blk),
          src1BlkStride(src1Blk),
          dstRepStride(dstRep),
          src0RepStride(src0Rep),
          src1RepStride(src1Rep) {}

    mindspeed_sim::Field dstBlkStride = 1;
    mindspeed_sim::Field src0BlkStride = 1;
    mindspeed_sim::Field src1BlkStride = 1;
    mindspeed_sim::Field dstRepStride = 8;
    mindspeed_sim::Field src0RepStride = 8;
    mindspeed_sim::Field src1RepStride = 8;
};

struct BrcbRepeatParams {
    BrcbRepeatParams() = default;
    BrcbRepeatParams(mindspeed_sim::Field dstBlk, mindspeed_sim::Field dstRep)
        : dstBlkStride(dstBlk), dstRepStride(dstRep) {}

    mindspeed_sim::Field dstBlkStride = 1;
    mindspeed_sim::Field dstRepStride = 8;
};

}  // namespace AscendC

namespace mindspeed_sim {

template <typename T>
VectorOperand OperandOf(const AscendC::LocalTensor<T>& tensor, Field blockStride = 1,
                        Field repeatStride = kBlocksPerRepeat) {
    return {TensorAccess::Address(tensor), ElementOf<T>(), blockStride, repeatStride};
}

inline void IssueCounted(VectorOp op, int64_t count, VectorOperand dst, VectorOperand src0, VectorOperand src1,
                         Immediate immediate, Site site) {
    Issue(VectorInstruction{op, true, count, 1, dst, src0, src1, immediate, site});
}

template <typename T>
constexpr void RequireFloat() {
    static_assert(!std::is_same_v<T, bfloat16_t>, "the A2 vector unit has no bf16 arithmetic: Cast to float first");
    static_assert(kIsOneOf<T, float, bfloat16_t>, "sim/ implements this instruction for float only");
}

template <typename T>
Immediate ImmediateOf(T value) {
    Immediate immediate;
    if constexpr (std::is_same_v<T, int32_t>) {
        immediate.integer = value;
    } else {
        RequireFloat<T>();
        immediate.real = value;
    }
    return immediate;
}

}  // namespace mindspeed_sim

#define MINDSPEED_SIM_SITE mindspeed_sim::Site site = mindspeed_sim::Site::Here()

#define MINDSPEED_SIM_BINARY(Name)                                                                                     \
    template <typename T>                                                                                              \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, const int32_t& count, \
              MINDSPEED_SIM_SITE) {                                                                                    \
        using namespace mindspeed_sim;                                                                                 \
        if constexpr (VectorOp::k##Name != VectorOp::kAdd || !std::is_same_v<T, half>) RequireFloat<T>();              \
        IssueCounted(VectorOp::k##Name, count, OperandOf(dst), OperandOf(src0), OperandOf(src1), {}, site);            \
    }                                                                                                                  \
    template <typename T>                                                                                              \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, uint64_t mask,        \
              mindspeed_sim::Field repeatTime, const BinaryRepeatParams& strides, MINDSPEED_SIM_SITE) {                \
        using namespace mindspeed_sim;                                                                                 \
        RequireFloat<T>();                                                                                             \
        Issue(VectorInstruction{VectorOp::k##Name, false, static_cast<int64_t>(mask), repeatTime,                      \
                                OperandOf(dst, strides.dstBlkStride, strides.dstRepStride),                            \
                                OperandOf(src0, strides.src0BlkStride, strides.src0RepStride),                         \
                                OperandOf(src1, strides.src1BlkStride, strides.src1RepStride), Immediate{}, site});    \
    }

#define MINDSPEED_SIM_UNARY(Name)                                                                               \
    template <typename T>                                                                                       \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count, MINDSPEED_SIM_SITE) { \
        using namespace mindspeed_sim;                                                                          \
        RequireFloat<T>();                                                                                      \
        IssueCounted(VectorOp::k##Name, count, OperandOf(dst), OperandOf(src), {}, {}, site);                   \
    }

#define MINDSPEED_SIM_WITH_SCALAR(Name)                                                                        \
    template <typename T>                                                                                      \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, const int32_t& count,     \
              MINDSPEED_SIM_SITE) {                                                                            \
        using namespace mindspeed_sim;                                                                         \
        IssueCounted(VectorOp::k##Name, count, OperandOf(dst), OperandOf(src), {}, ImmediateOf(scalar), site); \
    }

namespace AscendC {

MINDSPEED_SIM_BINARY(Add)
MINDSPEED_SIM_BINARY(Sub)
MINDSPEED_SIM_BINARY(Mul)
MINDSPEED_SIM_BINARY(Div)
MINDSPEED_SIM_BINARY(MulAddDst)
MINDSPEED_SIM_UNARY(Exp)
MINDSPEED_SIM_UNARY(Sqrt)
MINDSPEED_SIM_UNARY(Rsqrt)
MINDSPEED_SIM_UNARY(Reciprocal)
MINDSPEED_SIM_WITH_SCALAR(Adds)
MINDSPEED_SIM_WITH_SCALAR(Muls)

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, const int32_t& count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    IssueCounted(VectorOp::kDuplicate, count, OperandOf(dst), {}, {}, ImmediateOf(scalar), site);
}

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode, uint32_t count,
          MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    constexpr bool widens = std::is_same_v<T, float> && kIsOneOf<U, half, bfloat16_t>;
    constexpr bool narrows = std::is_same_v<U, float> && kIsOneOf<T, half, bfloat16_t>;
    static_assert(widens || narrows, "sim/ casts between float and the 16-bit float types only");
    if (widens && roundMode != RoundMode::CAST_NONE) Fault("Cast: illegal cast mode: widening takes CAST_NONE", site);
    if (std::is_same_v<T, bfloat16_t> && roundMode == RoundMode::CAST_NONE) {
        Fault("Cast: illegal cast mode: float to bf16 needs a rounding mode", site);
    }
    IssueCounted(VectorOp::kCast, count, OperandOf(dst), OperandOf(src), {}, {}, site);
}

// Within the unified buffer. A tail short of a whole block is dropped.
template <typename T>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    constexpr uint32_t perBlock = kBlockBytes / sizeof(T);
    IssueCounted(VectorOp::kCopy, count / perBlock * perBlock, OperandOf(dst), OperandOf(src), {}, {}, site);
}

// Fills one block of dst with each element of src, eight elements a repeat.
template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, mindspeed_sim::Field repeatTime,
          const BrcbRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireFloat<T>();
    Issue(VectorInstruction{VectorOp::kBrcb, false, 64, repeatTime,
                            OperandOf(dst, strides.dstBlkStride, strides.dstRepStride), OperandOf(src, 1, 1),
                            VectorOperand{}, Immediate{}, site});
}

// One sum a repeat. dstRepStride counts elements.
template <typename T>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask, int32_t repeatTime,
                    int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireFloat<T>();
    Issue(VectorInstruction{VectorOp::kWholeReduceSum, false, mask, repeatTime, OperandOf(dst, 1, dstRepStride),
                            OperandOf(src, srcBlkStride, srcRepStride), VectorOperand{}, Immediate{}, site});
}

// dst[i] is the element srcBaseAddr + srcOffset[i] bytes into src.
template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& srcOffset,
            uint32_t srcBaseAddr, uint32_t count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireFloat<T>();
    IssueCounted(VectorOp::kGather, count, OperandOf(dst), OperandOf(src), OperandOf(srcOffset),
                 ImmediateOf(static_cast<int32_t>(srcBaseAddr)), site);
}

}  // namespace AscendC

#undef MINDSPEED_SIM_BINARY
#undef MINDSPEED_SIM_UNARY
#undef MINDSPEED_SIM_WITH_SCALAR
#undef MINDSPEED_SIM_SITE
