#include "aclnn_mindspeed_solve_tril.h"
#include "op_kernel/linear_attention/delta_rule/solve_tiling.h"
#include "operator.h"

namespace mindspeed_ops::delta_rule_solve {

// It has a file of its own because it needs no cube, and so stays in a wheel that is built without CATLASS.
Tensor Solve(const Tensor& a, const OptionalTensor& cuSeqlens, at::ScalarType type) {
    const Tensor inverse = Output(a, a.sym_sizes(), type);
    if (!a.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedSolveTril, Dense(a), Dense(cuSeqlens), inverse);
    return inverse;
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Solve>(library, "solve_tril", "invert_triangles(Tensor a, Tensor? cu_seqlens, ScalarType dtype) -> Tensor")
        .Limits({{"chunk", 1, kMaxSolveChunk}});
}

}  // namespace mindspeed_ops::delta_rule_solve
