#include "aclnn_mindspeed_rotary.h"
#include "aclnn_mindspeed_rotary_table_grad.h"
#include "op_kernel/rotary/rotary_tiling.h"
#include "operator.h"

namespace mindspeed_ops::rotary_apply {

constexpr const char* kOp = "apply_rotary";

// The memory from a tensor's first head to the end of its last.
struct HeadSpan {
    Tensor elements;
    HeadStrides strides;
};

// Copies only a tensor whose channels are apart, or whose heads or tokens overlap or lie too far apart for one copy.
HeadSpan SpanOfHeads(const Tensor& tensor) {
    Tensor x = device::Plain(tensor);
    const auto steps = [&](int64_t dim) {
        return x.size(dim) == 1 || (x.stride(dim) >= x.size(3) && x.stride(dim) <= kMaxMatrixCols);
    };
    if (x.stride(3) != 1 || !steps(1) || !steps(2)) x = x.contiguous();
    // The stride of a size of one is free, and is chosen so that the rows are evenly spaced.
    const int64_t head = x.size(2) > 1 ? x.stride(2) : x.size(1) > 1 ? x.stride(1) : x.size(3);
    const int64_t token = x.size(1) > 1 ? x.stride(1) : x.size(2) * head;
    const int64_t last = (x.size(0) - 1) * x.stride(0) + (x.size(1) - 1) * token + (x.size(2) - 1) * head;
    return {x.as_strided({x.numel() > 0 ? last + x.size(3) : 0}, {1}), {x.stride(0), token, head}};
}

void ExpectPairs(const Tensor& x, const Tensor& cos) {
    TORCH_CHECK_VALUE(cos.size(2) % 2 == 0 && cos.size(2) <= x.size(3), kOp,
                      ": cos must have an even number of channels, and at most the ", x.size(3), " of x, got ",
                      cos.size(2));
}

template <bool transposed>
Tensor Rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
    const Tensor y = OutputLike(x);
    if (x.is_meta()) return y;
    ExpectPairs(x, cos);
    if (x.numel() == 0 || cos.numel() == 0) return y.copy_(x);

    const bool shared = cos.stride(0) == 0 && sin.stride(0) == 0;
    const auto table = [&](const Tensor& given) { return Dense(shared ? given.narrow(0, 0, 1) : given); };
    const auto [elements, strides] = SpanOfHeads(x);
    MINDSPEED_LAUNCH(aclnnMindspeedRotary, elements, table(cos), table(sin), x.size(0), x.size(1), x.size(2), x.size(3),
                     strides.batch, strides.token, strides.head, interleaved, transposed, y);
    return y;
}

// cos gives only the shape and the type.
std::tuple<Tensor, Tensor> TableGradients(const Tensor& dy, const Tensor& x, const Tensor& cos, bool interleaved) {
    const Tensor dcos = OutputLike(cos), dsin = OutputLike(cos);
    if (x.is_meta() || cos.numel() == 0) return {dcos, dsin};
    ExpectPairs(x, cos);

    const HeadSpan xSpan = SpanOfHeads(x), dySpan = SpanOfHeads(dy);
    MINDSPEED_LAUNCH(aclnnMindspeedRotaryTableGrad, xSpan.elements, dySpan.elements, x.size(0), x.size(1), x.size(2),
                     x.size(3), xSpan.strides.batch, xSpan.strides.token, xSpan.strides.head, interleaved,
                     dySpan.strides.batch, dySpan.strides.token, dySpan.strides.head, cos.size(2), dcos, dsin);
    return {dcos, dsin};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"cos", "sin"});
    if (call.RequiresGrad("cos") || call.RequiresGrad("sin")) call.Keep({"x"});
}

void Differentiate(Backward& call) {
    if (call.Needs("x")) call.Give({"x"}, call.Run("rotary_backward", {{"dy", call.Upstream(0)}}));
    if (call.Needs("cos") || call.Needs("sin")) {
        call.Give({"cos", "sin"}, call.Run("rotary_table_backward", {{"dy", call.Upstream(0)}}));
    }
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Rotate<false>>(library, kOp, "rotary_forward(Tensor x, Tensor cos, Tensor sin, bool interleaved) -> Tensor")
        .Limits({{"D", 0, kMaxRotaryChannels}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Rotate<true>>(library,
                                 "rotary_backward(Tensor dy, Tensor cos, Tensor sin, bool interleaved) -> Tensor");
    DefineBackward<TableGradients>(
        library,
        "rotary_table_backward(Tensor dy, Tensor x, Tensor cos, bool interleaved) -> (Tensor dcos, Tensor dsin)");
}

}  // namespace mindspeed_ops::rotary_apply
