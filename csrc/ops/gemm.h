// Planning and launching a GEMM on the cube, for the families that are built on it.
#pragma once

#include <functional>

#include "op_kernel/catlass/gemm/plan.h"
#include "workspace.h"

namespace mindspeed_ops::gemm {

// d = c + a b, for a [(G,) M, K] and b [(G,) K, N]. The shapes have been checked. The rows of d are contiguous, and c
// has its strides.
struct Gemm {
    Tensor a;
    Tensor b;
    Tensor d;
    OptionalTensor c = {};
    Grouping grouping = Grouping::kBatch;
    OptionalTensor groups = {};
    // Whether `groups` holds where each group ends, in place of its count.
    bool runningTotals = false;
    HeadSplit heads = {};
    // Two float scalars, or neither. Their quotient scales d before it is rounded.
    OptionalTensor multiplier = {};
    OptionalTensor divisor = {};
};

inline int64_t CeilDiv(int64_t total, int64_t part) {
    return (total + part - 1) / part;
}

// All of a plan but its operand type.
GemmPlan Plan(DirectCall& call, const char* op, const Gemm& gemm);
// How many blocks could have work.
int64_t CountTasks(const GemmPlan& plan);
bool HandsOver(const GemmPlan& plan);
constexpr int64_t kHandOverBytes = kGemmNarrowSide * kGemmWideSide * sizeof(float);

// One launch, for one or two GEMMs of 16-bit factors.
void Run(const char* op, std::initializer_list<Gemm> gemms);

// For a d of any strides, which is checked to be apart from the inputs. The second form has its own way to launch.
void RunInPlace(const char* op, const Gemm& gemm);
void RunInPlace(const char* op, Gemm gemm, const std::function<void(const Gemm&)>& run);

// These raise for CPU tensors only.
void CheckIndices(const char* op, const Tensor& indices, int64_t groups);
void CheckLimits(const char* op, const Tensor& limits, int64_t rows);

}  // namespace mindspeed_ops::gemm
