#include "aclnn_mindspeed_sinkhorn.h"
#include "aclnn_mindspeed_sinkhorn_grad.h"
#include "mhc.h"
#include "partials.h"

namespace mindspeed_ops::mhc::sinkhorn {

constexpr const char* kOp = "hc_split_sinkhorn";

// Checks what the table cannot, and gives the number of cores.
int64_t Slices(const Tensor& rows, int64_t streams, int64_t iterations) {
    CheckIterations(kOp, iterations);
    TORCH_CHECK_VALUE(streams >= 1 && streams <= kMaxStreams && rows.size(1) == (2 + streams) * streams, kOp,
                      ": hc_mult must be from 1 to ", kMaxStreams, " and fit the ", rows.size(1), " mixes, got ",
                      streams);
    return std::clamp<int64_t>(CeilDiv(rows.size(0), kTokenLanes), 1,
                               device::CoresOfStream(rows.device().index()).vector);
}

std::tuple<Tensor, Tensor, Tensor> Forward(const Tensor& mixes, const Tensor& alpha, const Tensor& bias,
                                           int64_t streams, int64_t iterations, double eps) {
    const Tensor pre = Output(mixes, TokenShape(mixes, 1, {c10::SymInt(streams)}), mixes.scalar_type()),
                 post = OutputLike(pre);
    const Tensor comb = Output(mixes, TokenShape(pre, 0, {c10::SymInt(streams)}), mixes.scalar_type());
    if (mixes.is_meta()) return {pre, post, comb};
    const Tensor rows = Rows(mixes);
    const int64_t slices = Slices(rows, streams, iterations);
    MINDSPEED_LAUNCH(aclnnMindspeedSinkhorn, rows, Dense(alpha), Dense(bias), streams, iterations, eps, slices,
                     Rows(pre), Rows(post), Matrices(comb));
    return {pre, post, comb};
}

std::tuple<Tensor, Tensor, Tensor> Gradients(const OptionalTensor& dpre, const OptionalTensor& dpost,
                                             const OptionalTensor& dcomb, const Tensor& mixes, const Tensor& alpha,
                                             const Tensor& bias, int64_t streams, int64_t iterations, double eps) {
    const Tensor dmixes = OutputLike(mixes), dalpha = OutputLike(alpha), dbias = OutputLike(bias);
    if (mixes.is_meta()) return {dmixes, dalpha, dbias};
    for (const OptionalTensor& gradient : {dpre, dpost, dcomb}) {
        TORCH_CHECK_VALUE(!gradient || gradient->size(-1) == streams, kOp, ": a gradient must have shape [..., ",
                          streams, "], got ", gradient->sizes());
    }
    const Tensor rows = Rows(mixes);
    const int64_t slices = Slices(rows, streams, iterations);
    const Tensor alphaPartials = PartialsOf(alpha, mixes, slices), biasPartials = PartialsOf(bias, mixes, slices);
    MINDSPEED_LAUNCH(aclnnMindspeedSinkhornGrad, rows, Dense(alpha), Dense(bias), Rows(dpre), Rows(dpost),
                     Matrices(dcomb), streams, iterations, eps, slices, Rows(dmixes), alphaPartials, biasPartials);
    SumPartials(alphaPartials, dalpha);
    SumPartials(biasPartials, dbias);
    return {dmixes, dalpha, dbias};
}

void Record(Recording& call) {
    for (size_t result = 0; result < 3; ++result) call.Track(call.Result(result));
    call.Keep({"mixes", "hc_scale", "hc_base"});
}

void Differentiate(Backward& call) {
    call.Give({"mixes", "hc_scale", "hc_base"},
              call.Run("sinkhorn_backward",
                       {{"dpre", call.Upstream(0)}, {"dpost", call.Upstream(1)}, {"dcomb", call.Upstream(2)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, kOp,
                    "sinkhorn_forward(Tensor mixes, Tensor hc_scale, Tensor hc_base, int hc_mult, int iterations, "
                    "float eps) -> (Tensor pre, Tensor post, Tensor comb)")
        .Limits({{"N", 1, kMaxStreams}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(
        library,
        "sinkhorn_backward(Tensor? dpre, Tensor? dpost, Tensor? dcomb, Tensor mixes, Tensor hc_scale, "
        "Tensor hc_base, int hc_mult, int iterations, float eps) -> "
        "(Tensor dmixes, Tensor dhc_scale, Tensor dhc_base)");
}

}  // namespace mindspeed_ops::mhc::sinkhorn
