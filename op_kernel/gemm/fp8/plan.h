// What the binding tells the kernels that read scaled FP8 matrices, and the functions that launch them.
#pragma once

#include "../../common/fp8_layout.h"
#include "../plan.h"

namespace mindspeed_ops {

// A matrix [outer, k] of bytes, or a stack of them. Its outer dimension is a's m, or b's n.
struct Fp8Operand {
    GemmOperand values;
    // [outer, blocks of k], or without `perRow` one for each block of outer too.
    GemmOperand scales;
    bool perRow;
    // This tells whether each word of the scales holds four exponents along k, in place of one float.
    bool packed;
};

// A run of an operand's outer dimension, decoded into a dense matrix that is transposed if the operand is.
struct Fp8Panel {
    Fp8Operand source;
    int64_t outerBegin;
    int64_t outerEnd;
    uint64_t address;
    int64_t pitch;
};

struct Fp8DecodePlan {
    Fp8Panel panels[2];
    uint32_t count;
    int64_t groupCount;
    int64_t k;
    FloatType type;
};

// The steps of k that a block's vector cores may be ahead of its cube.
constexpr uint32_t kFp8Steps = 3;
// A step of each factor is decoded into a square of this side, however the tile and the factor lie.
constexpr uint32_t kFp8StepSide = kGemmWideSide;
static_assert(kGemmDepth == kFp8StepSide && kGemmDepth == 2 * kFp8Block, "each vector core takes one block of a step");

struct Fp8GemmPlan {
    GemmPlan gemm;
    Fp8Operand a;
    Fp8Operand b;
    // The ring of decoded steps, each with a's square and then b's.
    Region steps;
    Region products;
};

}  // namespace mindspeed_ops

extern "C" __attribute__((visibility("default"))) void mindspeed_catlass_fp8_decode(
    const mindspeed_ops::Fp8DecodePlan* plan, uint32_t blocks, void* stream);
extern "C" __attribute__((visibility("default"))) void mindspeed_catlass_fp8_gemm(
    const mindspeed_ops::Fp8GemmPlan* plan, uint32_t blocks, void* stream);
