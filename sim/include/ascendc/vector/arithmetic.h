// Arithmetic lane by lane. Each call has a counted form, and one with a mask, repeats and strides. Integers wrap round.
#pragma once

#include "ascendc/vector/operands.h"

#define MINDSPEED_SIM_BINARY(Name, ...)                                                                               \
    template <typename T>                                                                                             \
    MINDSPEED_SIM_INLINE void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, \
                                   const int32_t& count, MINDSPEED_SIM_SITE) {                                        \
        using namespace mindspeed_sim;                                                                                \
        RequireType<T, __VA_ARGS__>();                                                                                \
        IssueCounted(VectorOp::k##Name, count, OperandOf(dst), OperandOf(src0), OperandOf(src1), {}, site);           \
    }                                                                                                                 \
    template <typename T, bool isSetMask = true>                                                                      \
    MINDSPEED_SIM_INLINE void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1, \
                                   mindspeed_sim::Mask mask, mindspeed_sim::Field repeatTime,                         \
                                   const BinaryRepeatParams& strides, MINDSPEED_SIM_SITE) {                           \
        using namespace mindspeed_sim;                                                                                \
        RequireType<T, __VA_ARGS__>();                                                                                \
        Issue(Strided(VectorOp::k##Name, mask.Lanes<isSetMask>(site), repeatTime, dst, src0, src1, strides, site));   \
    }

#define MINDSPEED_SIM_UNARY(Name, ...)                                                                             \
    template <typename T>                                                                                          \
    MINDSPEED_SIM_INLINE void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count,     \
                                   MINDSPEED_SIM_SITE) {                                                           \
        using namespace mindspeed_sim;                                                                             \
        RequireType<T, __VA_ARGS__>();                                                                             \
        IssueCounted(VectorOp::k##Name, count, OperandOf(dst), OperandOf(src), {}, {}, site);                      \
    }                                                                                                              \
    template <typename T, bool isSetMask = true>                                                                   \
    MINDSPEED_SIM_INLINE void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, mindspeed_sim::Mask mask, \
                                   mindspeed_sim::Field repeatTime, const UnaryRepeatParams& strides,              \
                                   MINDSPEED_SIM_SITE) {                                                           \
        using namespace mindspeed_sim;                                                                             \
        RequireType<T, __VA_ARGS__>();                                                                             \
        Issue(Strided(VectorOp::k##Name, mask.Lanes<isSetMask>(site), repeatTime, dst, src, strides, {}, site));   \
    }

#define MINDSPEED_SIM_WITH_SCALAR(Name, ...)                                                                   \
    template <typename T>                                                                                      \
    MINDSPEED_SIM_INLINE void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar,      \
                                   const int32_t& count, MINDSPEED_SIM_SITE) {                                 \
        using namespace mindspeed_sim;                                                                         \
        RequireType<T, __VA_ARGS__>();                                                                         \
        IssueCounted(VectorOp::k##Name, count, OperandOf(dst), OperandOf(src), {}, ImmediateOf(scalar), site); \
    }                                                                                                          \
    template <typename T, bool isSetMask = true>                                                               \
    MINDSPEED_SIM_INLINE void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar,      \
                                   mindspeed_sim::Mask mask, mindspeed_sim::Field repeatTime,                  \
                                   const UnaryRepeatParams& strides, MINDSPEED_SIM_SITE) {                     \
        using namespace mindspeed_sim;                                                                         \
        RequireType<T, __VA_ARGS__>();                                                                         \
        Issue(Strided(VectorOp::k##Name, mask.Lanes<isSetMask>(site), repeatTime, dst, src, strides,           \
                      ImmediateOf(scalar), site));                                                             \
    }

namespace AscendC {

MINDSPEED_SIM_BINARY(Add, float, half, int32_t, int16_t)
MINDSPEED_SIM_BINARY(Sub, float, half, int32_t, int16_t)
MINDSPEED_SIM_BINARY(Mul, float, half, int32_t, int16_t)
MINDSPEED_SIM_BINARY(Div, float, half)
MINDSPEED_SIM_BINARY(MulAddDst, float, half)
MINDSPEED_SIM_BINARY(AddRelu, float, half)
MINDSPEED_SIM_UNARY(Abs, float, half)
MINDSPEED_SIM_UNARY(Exp, float, half)
MINDSPEED_SIM_UNARY(Ln, float, half)
MINDSPEED_SIM_UNARY(Sqrt, float, half)
MINDSPEED_SIM_UNARY(Rsqrt, float, half)
MINDSPEED_SIM_UNARY(Reciprocal, float, half)
MINDSPEED_SIM_WITH_SCALAR(Adds, float, half, int32_t, int16_t)
MINDSPEED_SIM_WITH_SCALAR(Muls, float, half, int32_t, int16_t)
MINDSPEED_SIM_WITH_SCALAR(LeakyRelu, float, half)
// These five give NaN if either side is NaN, and put -0 below +0.
MINDSPEED_SIM_BINARY(Max, float, half, int32_t, int16_t)
MINDSPEED_SIM_BINARY(Min, float, half, int32_t, int16_t)
MINDSPEED_SIM_WITH_SCALAR(Maxs, float, half, int32_t, int16_t)
MINDSPEED_SIM_WITH_SCALAR(Mins, float, half, int32_t, int16_t)
MINDSPEED_SIM_UNARY(Relu, float, half, int32_t)
MINDSPEED_SIM_BINARY(And, int16_t, uint16_t)
MINDSPEED_SIM_BINARY(Or, int16_t, uint16_t)
MINDSPEED_SIM_UNARY(Not, int16_t, uint16_t)
// A signed type keeps its sign bit in both. On the way left, it loses the bits below that one.
MINDSPEED_SIM_WITH_SCALAR(ShiftLeft, int16_t, uint16_t, int32_t, uint32_t)
MINDSPEED_SIM_WITH_SCALAR(ShiftRight, int16_t, uint16_t, int32_t, uint32_t)

// dst += src * scalar. As in MulAddDst, the product is first rounded to dst's type, and may overflow there.
template <typename T, typename U>
MINDSPEED_SIM_INLINE void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src, const U& scalar,
                               const int32_t& count, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, float, half>(), RequireType<U, T, half>();
    IssueCounted(VectorOp::kAxpy, count, OperandOf(dst), OperandOf(src), {}, ImmediateOf(scalar), site);
}

template <typename T, typename U, bool isSetMask = true>
MINDSPEED_SIM_INLINE void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src, const U& scalar,
                               mindspeed_sim::Mask mask, mindspeed_sim::Field repeatTime,
                               const UnaryRepeatParams& strides, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, float, half>(), RequireType<U, T, half>();
    Issue(Strided(VectorOp::kAxpy, mask.Lanes<isSetMask>(site), repeatTime, dst, src, strides, ImmediateOf(scalar),
                  site));
}

}  // namespace AscendC

#undef MINDSPEED_SIM_BINARY
#undef MINDSPEED_SIM_UNARY
#undef MINDSPEED_SIM_WITH_SCALAR
