#include "aclnn_mindspeed_rope.h"
#include "aclnn_mindspeed_rope_grad.h"
#include "in_place.h"
#include "op_kernel/rotary/rope_tiling.h"
#include "operator.h"
#include "span.h"

namespace mindspeed_ops::rotary {

constexpr const char* kOp = "inplace_rope";

// With `keep`, returns the rotary channels as they were.
Tensor Rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool keep) {
    const Tensor kept =
        Output(x, {x.sym_size(0), x.sym_size(1), x.sym_size(2), cos.sym_size(2) * 2}, x.scalar_type(), keep);
    if (x.is_meta() || x.numel() == 0 || cos.numel() == 0) return kept;

    const int64_t channels = 2 * cos.size(2);
    TORCH_CHECK_VALUE(channels <= x.size(3), kOp, ": cos_half must have at most half the ", x.size(3),
                      " channels of x, got ", cos.size(2));
    const Tensor rotary = x.narrow(3, x.size(3) - channels, channels);
    const Tensor denseCos = Dense(cos);
    const Tensor denseSin = Dense(sin);
    ExpectApart(kOp, "x", rotary, {{"cos_half", denseCos}, {"sin_half", denseSin}});
    const auto launch = [&](const Tensor& elements, int64_t stride) {
        MINDSPEED_LAUNCH(aclnnMindspeedRope, elements, denseCos, denseSin, x.size(2), stride, keep, kept);
    };
    if (const auto span = SpanOfRows(rotary, 3); span && span->stride <= kMaxMatrixCols) {
        launch(span->elements, span->stride);
    } else {
        ChangeInPlace(rotary, [&](const Tensor& dense) { launch(Flat(dense), channels); });
    }
    return kept;
}

std::tuple<Tensor, Tensor, Tensor> Gradients(const Tensor& dy, const Tensor& cos, const Tensor& sin,
                                             const OptionalTensor& kept) {
    const Tensor dx = OutputLike(dy);
    const Tensor dcos = OutputLike(cos, kept.has_value());
    const Tensor dsin = OutputLike(cos, kept.has_value());
    if (dy.is_meta()) return {dx, dcos, dsin};
    if (cos.numel() == 0) return {dx.copy_(dy), dcos, dsin};

    MINDSPEED_LAUNCH(aclnnMindspeedRopeGrad, Dense(dy), Dense(cos), Dense(sin), Dense(kept), dx, dcos, dsin);
    return {dx, dcos, dsin};
}

void Record(Recording& call) {
    call.Track(call["x"].toTensor());
    call.Keep({"cos_half", "sin_half"});
    if (!call["keep"].toBool()) return;
    call.KeepResult(0);
    call.KeepDependence();
}

void Differentiate(Backward& call) {
    // Rotating the result back would not give the input: it has been rounded, and cos² + sin² may be anything.
    TORCH_CHECK(call.Result(0) || !(call.Needs("cos_half") || call.Needs("sin_half")),
                "rope_rotate: the gradients of cos_half and sin_half need keep=True");
    call.Give({"x", "cos_half", "sin_half"},
              call.Run("rope_backward", {{"dy", call.Upstream(0)}, {"kept", call.Result(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Rotate>(library, kOp,
                   "rope_rotate(Tensor(a!) x, Tensor cos_half, Tensor sin_half, bool keep=False) -> Tensor")
        .Limits({{"half", 0, kMaxRopePairs}, {"D", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(library,
                              "rope_backward(Tensor dy, Tensor cos_half, Tensor sin_half, Tensor? kept=None) "
                              "-> (Tensor dx, Tensor dcos, Tensor dsin)");
}

}  // namespace mindspeed_ops::rotary
