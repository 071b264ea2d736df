// Arithmetic lane by lane. Each call has a counted form, and one with a mask, repeats and strides.
#pragma once

#include "ascendc/vector/operands.h"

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
        Issue(Strided(VectorOp::k##Name, mask, repeatTime, dst, src0, src1, strides, site));                           \
    }

#define MINDSPEED_SIM_UNARY(Name)                                                                                   \
    template <typename T>                                                                                           \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count, MINDSPEED_SIM_SITE) {     \
        using namespace mindspeed_sim;                                                                              \
        RequireFloat<T>();                                                                                          \
        IssueCounted(VectorOp::k##Name, count, OperandOf(dst), OperandOf(src), {}, {}, site);                       \
    }                                                                                                               \
    template <typename T>                                                                                           \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint64_t mask, mindspeed_sim::Field repeatTime, \
              const UnaryRepeatParams& strides, MINDSPEED_SIM_SITE) {                                               \
        using namespace mindspeed_sim;                                                                              \
        RequireFloat<T>();                                                                                          \
        Issue(Strided(VectorOp::k##Name, mask, repeatTime, dst, src, strides, {}, site));                           \
    }

#define MINDSPEED_SIM_WITH_SCALAR(Name, takesInt32)                                                            \
    template <typename T>                                                                                      \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, const int32_t& count,     \
              MINDSPEED_SIM_SITE) {                                                                            \
        using namespace mindspeed_sim;                                                                         \
        if constexpr (!takesInt32) RequireFloat<T>();                                                          \
        IssueCounted(VectorOp::k##Name, count, OperandOf(dst), OperandOf(src), {}, ImmediateOf(scalar), site); \
    }                                                                                                          \
    template <typename T>                                                                                      \
    void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, uint64_t mask,            \
              mindspeed_sim::Field repeatTime, const UnaryRepeatParams& strides, MINDSPEED_SIM_SITE) {         \
        using namespace mindspeed_sim;                                                                         \
        if constexpr (!takesInt32) RequireFloat<T>();                                                          \
        Issue(Strided(VectorOp::k##Name, mask, repeatTime, dst, src, strides, ImmediateOf(scalar), site));     \
    }

namespace AscendC {

MINDSPEED_SIM_BINARY(Add)
MINDSPEED_SIM_BINARY(Sub)
MINDSPEED_SIM_BINARY(Mul)
MINDSPEED_SIM_BINARY(Div)
MINDSPEED_SIM_BINARY(MulAddDst)
MINDSPEED_SIM_UNARY(Abs)
MINDSPEED_SIM_UNARY(Exp)
MINDSPEED_SIM_UNARY(Ln)
MINDSPEED_SIM_UNARY(Sqrt)
MINDSPEED_SIM_UNARY(Rsqrt)
MINDSPEED_SIM_UNARY(Reciprocal)
MINDSPEED_SIM_WITH_SCALAR(Adds, true)
MINDSPEED_SIM_WITH_SCALAR(Muls, true)
// dst += src * scalar.
MINDSPEED_SIM_WITH_SCALAR(Axpy, false)
// These four give NaN if either side is NaN, and put -0 below +0.
MINDSPEED_SIM_BINARY(Max)
MINDSPEED_SIM_BINARY(Min)
MINDSPEED_SIM_WITH_SCALAR(Maxs, false)
MINDSPEED_SIM_WITH_SCALAR(Mins, false)

}  // namespace AscendC

#undef MINDSPEED_SIM_BINARY
#undef MINDSPEED_SIM_UNARY
#undef MINDSPEED_SIM_WITH_SCALAR
