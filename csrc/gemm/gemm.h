// Planning and launching a GEMM on the cube, for the families that are built on it.
#pragma once

#include <functional>

#include "op_kernel/gemm/plan.h"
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
    // This tells whether `groups` holds where each group ends, in place of its count.
    bool runningTotals = false;
    HeadSplit heads = {};
    // Two float scalars, or neither. Their quotient scales d before it is rounded.
    OptionalTensor multiplier = {};
    OptionalTensor divisor = {};
    // With one of these int32 lists, the factor is a dense matrix of tokens, or its transpose, and the list picks the
    // rows that are grouped. N is then a multiple of 16, and there is no c.
    OptionalTensor aRows = {};
    OptionalTensor bRows = {};
    // This tells whether the rows past the last group stay unwritten.
    bool skipsRest = false;
};

// A matrix, or a stack of them, whose rows or whose columns are contiguous is read without a copy. Others are copied.
Tensor Readable(const Tensor& given);
bool IsTransposed(const Tensor& readable);
GemmOperand Describe(DirectCall& call, const char* name, const Tensor& given);

// All of a plan but its operand type.
GemmPlan Plan(DirectCall& call, const char* op, const Gemm& gemm);
// At most this many blocks could have work.
int64_t CountTasks(const GemmPlan& plan);
bool HandsOver(const GemmPlan& plan);
constexpr int64_t kHandOverBytes = kGemmNarrowSide * kGemmWideSide * sizeof(float);

// The build finds it here for every family that includes this, and lists the library among those that they need.
inline auto Launcher() {
    return MINDSPEED_CATLASS(gemm);
}

// Fills in a launch with its workspace, for one or two GEMMs of 16-bit factors. Returns its blocks, or 0 without work.
int64_t PlanLaunch(DirectCall& call, const char* op, std::initializer_list<Gemm> gemms, GemmLaunch& launch);

// One launch, for one or two GEMMs of 16-bit factors.
void Run(const char* op, std::initializer_list<Gemm> gemms);

// For a d of any strides, which is checked to be apart from the inputs. The second form has its own way to launch.
void RunInPlace(const char* op, const Gemm& gemm);
void RunInPlace(const char* op, Gemm gemm, const std::function<void(const Gemm&)>& run);

// A schema cannot say that c is d, so there `accumulate` does.
OptionalTensor Addend(const char* op, const Tensor& d, const OptionalTensor& c, bool accumulate);

// These raise for CPU tensors only.
void CheckIndices(const char* op, const Tensor& indices, int64_t groups);
void CheckLimits(const char* op, const Tensor& limits, int64_t rows);

}  // namespace mindspeed_ops::gemm
