#include "aclnn_mindspeed_gdn_beta_decay.h"
#include "aclnn_mindspeed_gdn_beta_decay_grad.h"
#include "op_host/common/slices.h"
#include "partials.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

void CheckInputs(const char* op, const Tensor& b, const Tensor& a, const Tensor& aLog, const Tensor& dtBias) {
    TORCH_CHECK_VALUE(b.dim() > 0, op, ": b must have at least one dimension, got a scalar");
    ExpectShape(op, "a", a, b.sym_sizes());
    ExpectShape(op, "A_log", aLog, b.sym_size(-1));
    ExpectShape(op, "dt_bias", dtBias, b.sym_size(-1));
}

// As [tokens, heads].
Tensor Rows(const Tensor& tensor) {
    return Dense(tensor).view({c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1)), tensor.size(-1)});
}

std::tuple<Tensor, Tensor> Forward(const Tensor& b, const Tensor& a, const Tensor& aLog, const Tensor& dtBias) {
    CheckInputs("gdn_beta_decay", b, a, aLog, dtBias);
    const Tensor beta = Output(b, b.sym_sizes(), b.scalar_type());
    const Tensor g = Output(b, b.sym_sizes(), at::kFloat);
    if (b.is_meta()) return {beta, g};

    MINDSPEED_LAUNCH(aclnnMindspeedGdnBetaDecay, Rows(b), Rows(a), Dense(aLog), Dense(dtBias), Rows(beta), Rows(g));
    return {beta, g};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> Backward(const Tensor& dbeta, const Tensor& dg, const Tensor& b,
                                                    const Tensor& a, const Tensor& aLog, const Tensor& dtBias,
                                                    const Tensor& g) {
    constexpr const char* op = "gdn_beta_decay_backward";
    CheckInputs(op, b, a, aLog, dtBias);
    ExpectShape(op, "g", g, b.sym_sizes());
    ExpectShape(op, "dbeta", dbeta, b.sym_sizes());
    ExpectShape(op, "dg", dg, b.sym_sizes());
    const Tensor db = Output(b, b.sym_sizes(), b.scalar_type());
    const Tensor da = Output(b, b.sym_sizes(), b.scalar_type());
    const Tensor daLog = GradientOf(aLog, b);
    const Tensor ddtBias = GradientOf(dtBias, b);
    if (b.is_meta()) return {db, da, daLog, ddtBias};

    const Tensor rows = Rows(b);
    const int64_t slices = NormSlices(rows.size(0), rows.size(1), device::CoresOf(b.device().index()).vector);
    const Tensor aLogPartials = PartialsOf(aLog, b, slices);
    const Tensor dtBiasPartials = PartialsOf(dtBias, b, slices);
    MINDSPEED_LAUNCH(aclnnMindspeedGdnBetaDecayGrad, rows, Rows(a), Dense(aLog), Dense(dtBias), Rows(g), Rows(dbeta),
                     Rows(dg), slices, Rows(db), Rows(da), aLogPartials, dtBiasPartials);
    SumPartials(aLogPartials, daLog);
    SumPartials(dtBiasPartials, ddtBias);
    return {db, da, daLog, ddtBias};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def("gdn_beta_decay_forward(Tensor b, Tensor a, Tensor A_log, Tensor dt_bias) -> (Tensor beta, Tensor g)");
    library.def(
        "gdn_beta_decay_backward(Tensor dbeta, Tensor dg, Tensor b, Tensor a, Tensor A_log, Tensor dt_bias, Tensor g) "
        "-> (Tensor db, Tensor da, Tensor dA_log, Tensor ddt_bias)");
    Implement<Forward>(library, "gdn_beta_decay_forward");
    Implement<Backward>(library, "gdn_beta_decay_backward");
}

}  // namespace mindspeed_ops
