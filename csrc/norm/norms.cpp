#include "aclnn_mindspeed_norm.h"
#include "aclnn_mindspeed_norm_grad.h"
#include "op_host/common/slices.h"
#include "op_kernel/common/layout.h"
#include "partials.h"

namespace mindspeed_ops::norms {

std::tuple<Tensor, Tensor, Tensor> Forward(const Tensor& x, const OptionalTensor& residual, const OptionalTensor& gate,
                                           const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                                           bool mean, bool siluGate, std::optional<at::ScalarType> yType,
                                           std::optional<at::ScalarType> sumType, bool roundSum) {
    const bool keepSum = sumType.has_value();
    const Tensor y = Output(x, x.sym_sizes(), yType.value_or(x.scalar_type()));
    const Tensor rstd = Output(x, RowShape(x), at::kFloat);
    const Tensor sum = Output(x, x.sym_sizes(), sumType.value_or(residual.value_or(x).scalar_type()), keepSum);
    if (x.is_meta()) return {y, rstd, sum};

    MINDSPEED_LAUNCH(aclnnMindspeedNorm, Rows(x), Rows(residual), Rows(gate), Dense(weight), Dense(bias), mean,
                     siluGate, eps, keepSum, roundSum, Rows(y), Flat(rstd), Rows(sum, keepSum));
    return {y, rstd, sum};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> Gradients(const Tensor& dy, const Tensor& x, const Tensor& rstd,
                                                             const OptionalTensor& residual, const OptionalTensor& gate,
                                                             const OptionalTensor& weight, const OptionalTensor& bias,
                                                             const OptionalTensor& dsum, bool mean, bool siluGate,
                                                             bool xIsNormalised) {
    // In x's type, the residual's gradient is dx itself.
    const at::ScalarType residualType = residual.value_or(x).scalar_type();
    const bool splitResidual = residualType != x.scalar_type();
    const Tensor dx = OutputLike(x);
    const Tensor dresidual = Output(x, x.sym_sizes(), residualType, splitResidual);
    const Tensor dgate = OutputLike(x, gate.has_value());
    const Tensor dweight = GradientOf(weight, x);
    const Tensor dbias = GradientOf(bias, x);
    if (x.is_meta()) return {dx, dresidual, dgate, dweight, dbias};

    const int64_t slices = NormSlices(rstd.numel(), x.size(-1), device::CoresOfStream(x.device().index()).vector);
    const Tensor weightPartials = PartialsOf(weight, x, slices);
    const Tensor biasPartials = PartialsOf(bias, x, slices);
    MINDSPEED_LAUNCH(aclnnMindspeedNormGrad, Rows(dy), Rows(x), Flat(rstd), Rows(residual), Rows(gate), Dense(weight),
                     Dense(bias), Rows(dsum), mean, siluGate, xIsNormalised, splitResidual, slices, Rows(dx),
                     Rows(dresidual, splitResidual), Rows(dgate, gate.has_value()), weightPartials, biasPartials);
    SumPartials(weightPartials, dweight);
    SumPartials(biasPartials, dbias);
    return {dx, dresidual, dgate, dweight, dbias};
}

void Record(Recording& call) {
    const auto sumType = call["sum_dtype"].toOptional<at::ScalarType>();
    call.Track(call["y"].toTensor());
    if (sumType) call.Track(call["sum"].toTensor());
    call.Keep({"rstd", "gate", "weight", "bias"});
    // A rounded sum is what the norm saw. Any other stored sum is not, so the backward adds the two parts again.
    if (call["round_sum"].toBool() && sumType == call["x"].toTensor().scalar_type()) {
        call.Keep("x", call["sum"].toTensor());
    } else {
        call.Keep({"x", "residual"});
    }
}

void Differentiate(Backward& call) {
    const Tensor x = call["x"].toTensor();
    const Tensor dy = call.UpstreamOrZeros(0, x, call["y_dtype"].toOptional<at::ScalarType>());
    std::vector<Tensor> gradients = call.Run("norm_backward", {{"dy", dy}, {"dsum", call.Upstream(1)}});
    if (call["residual"].toOptional<Tensor>().value_or(x).scalar_type() == x.scalar_type()) gradients[1] = gradients[0];
    call.Give({"x", "residual", "gate", "weight", "bias"}, gradients);
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(
        library, "norm_forward",
        "norm_forward(Tensor x, Tensor? residual=None, Tensor? gate=None, Tensor? weight=None, Tensor? bias=None, "
        "float eps=1e-6, bool mean=True, bool silu_gate=True, ScalarType? y_dtype=None, ScalarType? sum_dtype=None, "
        "bool round_sum=False) -> (Tensor y, Tensor rstd, Tensor sum)")
        .Limits({{"D", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(
        library,
        "norm_backward(Tensor dy, Tensor x, Tensor rstd, Tensor? residual=None, Tensor? gate=None, "
        "Tensor? weight=None, Tensor? bias=None, Tensor? dsum=None, bool mean=True, bool silu_gate=True, "
        "bool x_is_normalised=False) -> (Tensor dx, Tensor dresidual, Tensor dgate, Tensor dweight, Tensor dbias)");
}

}  // namespace mindspeed_ops::norms
