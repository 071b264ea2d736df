#include "aclnn_mindspeed_gdn_beta_decay.h"
#include "aclnn_mindspeed_gdn_beta_decay_grad.h"
#include "op_host/common/slices.h"
#include "op_kernel/common/layout.h"
#include "partials.h"

namespace mindspeed_ops::gates {

std::tuple<Tensor, Tensor> Forward(const Tensor& b, const Tensor& a, const Tensor& aLog, const Tensor& dtBias) {
    const Tensor beta = OutputLike(b);
    const Tensor g = Output(b, b.sym_sizes(), at::kFloat);
    if (b.is_meta()) return {beta, g};

    MINDSPEED_LAUNCH(aclnnMindspeedGdnBetaDecay, Rows(b), Rows(a), Dense(aLog), Dense(dtBias), Rows(beta), Rows(g));
    return {beta, g};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> Gradients(const Tensor& dbeta, const Tensor& dg, const Tensor& b,
                                                     const Tensor& a, const Tensor& aLog, const Tensor& dtBias,
                                                     const Tensor& g) {
    const Tensor db = OutputLike(b);
    const Tensor da = OutputLike(b);
    const Tensor daLog = GradientOf(aLog, b);
    const Tensor ddtBias = GradientOf(dtBias, b);
    if (b.is_meta()) return {db, da, daLog, ddtBias};

    const Tensor rows = Rows(b);
    const int64_t slices = NormSlices(rows.size(0), rows.size(1), device::CoresOfStream(b.device().index()).vector);
    const Tensor aLogPartials = PartialsOf(aLog, b, slices);
    const Tensor dtBiasPartials = PartialsOf(dtBias, b, slices);
    MINDSPEED_LAUNCH(aclnnMindspeedGdnBetaDecayGrad, rows, Rows(a), Dense(aLog), Dense(dtBias), Rows(g), Rows(dbeta),
                     Rows(dg), slices, Rows(db), Rows(da), aLogPartials, dtBiasPartials);
    SumPartials(aLogPartials, daLog);
    SumPartials(dtBiasPartials, ddtBias);
    return {db, da, daLog, ddtBias};
}

void Record(Recording& call) {
    call.Track(call["beta"].toTensor());
    call.Track(call["g"].toTensor());
    call.Keep({"b", "a", "A_log", "dt_bias"});
    call.KeepCopies({"g"});
}

void Differentiate(Backward& call) {
    const Tensor dbeta = call.UpstreamOrZeros(0, call["b"].toTensor());
    const Tensor dg = call.UpstreamOrZeros(1, call["g"].toTensor());
    call.Give({"b", "a", "A_log", "dt_bias"}, call.Run("gdn_beta_decay_backward", {{"dbeta", dbeta}, {"dg", dg}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(
        library, "gdn_beta_decay",
        "gdn_beta_decay_forward(Tensor b, Tensor a, Tensor A_log, Tensor dt_bias) -> (Tensor beta, Tensor g)")
        .Limits({{"H", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(
        library,
        "gdn_beta_decay_backward(Tensor dbeta, Tensor dg, Tensor b, Tensor a, Tensor A_log, Tensor dt_bias, "
        "Tensor g) -> (Tensor db, Tensor da, Tensor dA_log, Tensor ddt_bias)");
}

}  // namespace mindspeed_ops::gates
