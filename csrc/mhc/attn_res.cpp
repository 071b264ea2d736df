#include "aclnn_mindspeed_attn_res.h"
#include "aclnn_mindspeed_attn_res_grad.h"
#include "op_host/common/slices.h"
#include "op_kernel/mhc/attn_res_tiling.h"
#include "partials.h"

namespace mindspeed_ops::attn_res {

// [..., n, H] as a dense [tokens, n, H].
Tensor ByToken(const Tensor& blocks) {
    const int64_t tokens = c10::multiply_integers(blocks.sizes().slice(0, blocks.dim() - 2));
    return Dense(blocks).view({tokens, blocks.size(-2), blocks.size(-1)});
}

Tensor Forward(const Tensor& prefixSum, const Tensor& blocks, const Tensor& proj, const Tensor& norm, double eps) {
    const Tensor y = OutputLike(prefixSum);
    if (y.is_meta()) return y;
    MINDSPEED_LAUNCH(aclnnMindspeedAttnRes, Rows(prefixSum), ByToken(blocks), Dense(proj), Dense(norm), eps, Rows(y));
    return y;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> Gradients(const Tensor& dy, const Tensor& prefixSum, const Tensor& blocks,
                                                     const Tensor& proj, const Tensor& norm, double eps) {
    const Tensor dprefixSum = OutputLike(prefixSum), dblocks = OutputLike(blocks);
    const Tensor dproj = OutputLike(proj), dnorm = OutputLike(norm);
    if (dy.is_meta()) return {dprefixSum, dblocks, dproj, dnorm};
    const Tensor sources = ByToken(blocks);
    const int64_t slices = NormSlices(sources.size(0), (sources.size(1) + 1) * sources.size(2),
                                      device::CoresOfStream(dy.device().index()).vector);
    const Tensor projPartials = PartialsOf(proj, dy, slices), normPartials = PartialsOf(norm, dy, slices);
    MINDSPEED_LAUNCH(aclnnMindspeedAttnResGrad, Rows(prefixSum), sources, Dense(proj), Dense(norm), Rows(dy), eps,
                     slices, Rows(dprefixSum), ByToken(dblocks), projPartials, normPartials);
    SumPartials(projPartials, dproj);
    SumPartials(normPartials, dnorm);
    return {dprefixSum, dblocks, dproj, dnorm};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"prefix_sum", "block_residual", "proj_weight", "norm_weight"});
}

void Differentiate(Backward& call) {
    call.Give({"prefix_sum", "block_residual", "proj_weight", "norm_weight"},
              call.Run("attn_res_backward", {{"dy", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, "attn_res",
                    "attn_res_forward(Tensor prefix_sum, Tensor block_residual, Tensor proj_weight, "
                    "Tensor norm_weight, float eps) -> Tensor")
        .Limits({{"H", 0, kMaxAttnResCols}, {"n", 0, kMaxResidualBlocks}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(library,
                              "attn_res_backward(Tensor dy, Tensor prefix_sum, Tensor block_residual, "
                              "Tensor proj_weight, Tensor norm_weight, float eps) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace mindspeed_ops::attn_res
