#include "aclnn_mindspeed_rope.h"
#include "aclnn_mindspeed_rope_grad.h"
#include "in_place.h"
#include "no_gradient.h"
#include "op_kernel/common/layout.h"
#include "span.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

// Returns the shape of the rotary channels.
std::vector<c10::SymInt> CheckInputs(const char* op, const char* name, const Tensor& x, const Tensor& cos,
                                     const Tensor& sin) {
    ExpectDims(op, name, x, 4);
    ExpectDims(op, "cos_half", cos, 3);
    const c10::SymInt pairs = cos.sym_size(2);
    ExpectShape(op, "cos_half", cos, {x.sym_size(0), x.sym_size(1), pairs});
    ExpectShape(op, "sin_half", sin, cos.sym_sizes());
    TORCH_CHECK_VALUE(pairs * 2 <= x.sym_size(3), op, ": cos_half must have at most half the ", x.sym_size(3),
                      " channels of ", name, ", got ", pairs);
    return {x.sym_size(0), x.sym_size(1), x.sym_size(2), pairs * 2};
}

Tensor Rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool keep) {
    constexpr const char* op = "inplace_rope";
    const Tensor kept = Output(x, CheckInputs(op, "x", x, cos, sin), x.scalar_type(), keep);
    if (x.is_meta() || x.numel() == 0 || cos.numel() == 0) return kept;

    ExpectApart(op, "x", x, "cos_half", cos);
    ExpectApart(op, "x", x, "sin_half", sin);
    const int64_t channels = 2 * cos.size(2);
    const auto launch = [&](const Tensor& elements, int64_t stride) {
        MINDSPEED_LAUNCH(aclnnMindspeedRope, elements, Dense(cos), Dense(sin), x.size(2), stride, keep, kept);
    };
    const Tensor rotary = x.narrow(3, x.size(3) - channels, channels);
    if (const auto span = SpanOfRows(rotary, 3); span && span->stride <= kMaxMatrixCols) {
        x.unsafeGetTensorImpl()->bump_version();
        launch(span->elements, span->stride);
    } else {
        ChangeInPlace(op, "x", rotary, [&](const Tensor& dense) { launch(dense.view({-1}), channels); });
    }
    return kept;
}

std::tuple<Tensor, Tensor, Tensor> Backward(const Tensor& dy, const Tensor& cos, const Tensor& sin,
                                            const OptionalTensor& kept) {
    constexpr const char* op = "inplace_rope_backward";
    ExpectShape(op, "kept", kept, CheckInputs(op, "dy", dy, cos, sin));
    const Tensor dx = Output(dy, dy.sym_sizes(), dy.scalar_type());
    const Tensor dcos = Output(dy, cos.sym_sizes(), cos.scalar_type(), kept.has_value());
    const Tensor dsin = Output(dy, cos.sym_sizes(), cos.scalar_type(), kept.has_value());
    if (dy.is_meta()) return {dx, dcos, dsin};
    if (cos.numel() == 0) return {dx.copy_(dy), dcos, dsin};

    MINDSPEED_LAUNCH(aclnnMindspeedRopeGrad, Dense(dy), Dense(cos), Dense(sin), Dense(kept), dx, dcos, dsin);
    return {dx, dcos, dsin};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def("rope_rotate(Tensor(a!) x, Tensor cos_half, Tensor sin_half, bool keep=False) -> Tensor");
    library.def(
        "rope_backward(Tensor dy, Tensor cos_half, Tensor sin_half, Tensor? kept=None) "
        "-> (Tensor dx, Tensor dcos, Tensor dsin)");
    Implement<Rotate>(library, "rope_rotate");
    ImplementWithoutGradient<Backward>(library, "rope_backward");
}

}  // namespace mindspeed_ops
