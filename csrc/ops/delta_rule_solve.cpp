#include "aclnn_mindspeed_solve_tril.h"
#include "no_gradient.h"
#include "sequences.h"

namespace mindspeed_ops {
namespace {

at::Tensor Solve(const at::Tensor& a, const OptionalTensor& cuSeqlens, at::ScalarType type) {
    ExpectDims("solve_tril", "A", a, 4);
    CountSequences("solve_tril", a, cuSeqlens);
    const at::Tensor inverse = Output(a, a.sym_sizes(), type);
    if (!a.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedSolveTril, Dense(a), Dense(cuSeqlens), inverse);
    return inverse;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def("invert_triangles(Tensor a, Tensor? cu_seqlens, ScalarType dtype) -> Tensor");
    ImplementWithoutGradient<Solve>(library, "invert_triangles");
}

}  // namespace mindspeed_ops
