#include "aclnn_mindspeed_mhc_post.h"
#include "aclnn_mindspeed_mhc_post_grad.h"
#include "mhc.h"

namespace mindspeed_ops::mhc::post {

Tensor Forward(const Tensor& x, const OptionalTensor& hRes, const Tensor& hOut, const Tensor& hPost) {
    const Tensor y = OutputLike(x);
    if (x.is_meta() || x.numel() == 0) return y;
    MINDSPEED_LAUNCH(aclnnMindspeedMhcPost, Matrices(x), Rows(hOut), Matrices(hRes), Rows(hPost), Matrices(y));
    return y;
}

// Without h_res, dx is dy, and is left to the caller.
std::tuple<Tensor, Tensor, Tensor, Tensor> Gradients(const Tensor& dy, const OptionalTensor& x,
                                                     const OptionalTensor& hRes, const Tensor& hOut,
                                                     const Tensor& hPost) {
    const bool mixes = hRes.has_value();
    TORCH_CHECK_VALUE(x.has_value() == mixes, "mhc_post_backward: give both x and h_res, or neither");
    const Tensor dx = OutputLike(dy, mixes), dhRes = OutputLike(hRes.value_or(hPost), mixes);
    const Tensor dhOut = OutputLike(hOut), dhPost = OutputLike(hPost);
    if (dy.is_meta() || dy.numel() == 0) return {dx, dhRes, dhOut, dhPost};
    MINDSPEED_LAUNCH(aclnnMindspeedMhcPostGrad, Matrices(dy), Rows(hOut), Matrices(x), Matrices(hRes), Rows(hPost),
                     Matrices(dx, mixes), Rows(dhOut), Matrices(dhRes, mixes), Rows(dhPost));
    return {dx, dhRes, dhOut, dhPost};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"h_out", "h_post"});
    if (call["h_res"].isTensor()) call.Keep({"x", "h_res"});
}

void Differentiate(Backward& call) {
    std::vector<Tensor> gradients = call.Run("mhc_post_backward", {{"dy", call.Upstream(0)}});
    if (call["h_res"].isNone()) gradients[0] = *call.Upstream(0);
    call.Give({"x", "h_res", "h_out", "h_post"}, gradients);
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, "mhc_post",
                    "mhc_post_forward(Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post) -> Tensor")
        .Limits({{"N", 1, kMaxStreams}, {"D", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(library,
                              "mhc_post_backward(Tensor dy, Tensor? x, Tensor? h_res, Tensor h_out, Tensor h_post) -> "
                              "(Tensor dx, Tensor dh_res, Tensor dh_out, Tensor dh_post)");
}

}  // namespace mindspeed_ops::mhc::post
