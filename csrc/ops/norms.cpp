#include <c10/util/accumulate.h>

#include "aclnn_mindspeed_norm.h"
#include "aclnn_mindspeed_norm_grad.h"
#include "op_host/common/slices.h"
#include "partials.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

// Returns the shape of rstd.
c10::SymIntArrayRef CheckInputs(const char* op, const Tensor& x, const OptionalTensor& residual,
                                const OptionalTensor& gate, const OptionalTensor& weight, const OptionalTensor& bias) {
    TORCH_CHECK_VALUE(x.dim() > 0, op, ": x must have at least one dimension, got a scalar");
    const c10::SymIntArrayRef shape = x.sym_sizes();
    ExpectShape(op, "residual", residual, shape);
    ExpectShape(op, "gate", gate, shape);
    ExpectShape(op, "weight", weight, shape.back());
    ExpectShape(op, "bias", bias, shape.back());
    return shape.slice(0, x.dim() - 1);
}

// Views tensors of x's shape as [rows, cols].
class Flattener {
public:
    explicit Flattener(const Tensor& x)
        : rows(c10::multiply_integers(x.sizes().slice(0, x.dim() - 1))), cols(x.size(-1)) {}

    Tensor operator()(const Tensor& tensor, bool wanted = true) const {
        return wanted ? Dense(tensor).view({rows, cols}) : tensor;
    }

    OptionalTensor operator()(const OptionalTensor& tensor) const {
        return tensor ? OptionalTensor((*this)(*tensor)) : std::nullopt;
    }

    const int64_t rows;
    const int64_t cols;
};

std::tuple<Tensor, Tensor, Tensor> Forward(const Tensor& x, const OptionalTensor& residual, const OptionalTensor& gate,
                                           const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                                           bool mean, bool siluGate, std::optional<at::ScalarType> yType,
                                           std::optional<at::ScalarType> sumType, bool roundSum) {
    const c10::SymIntArrayRef rowShape = CheckInputs("norm_forward", x, residual, gate, weight, bias);
    const bool keepSum = sumType.has_value();
    const Tensor y = Output(x, x.sym_sizes(), yType.value_or(x.scalar_type()));
    const Tensor rstd = Output(x, rowShape, at::kFloat);
    const Tensor sum = Output(x, x.sym_sizes(), sumType.value_or(residual.value_or(x).scalar_type()), keepSum);
    if (x.is_meta()) return {y, rstd, sum};

    const Flattener flat(x);
    MINDSPEED_LAUNCH(aclnnMindspeedNorm, flat(x), flat(residual), flat(gate), Dense(weight), Dense(bias), mean,
                     siluGate, eps, keepSum, roundSum, flat(y), rstd.view({flat.rows}), flat(sum, keepSum));
    return {y, rstd, sum};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> Backward(const Tensor& dy, const Tensor& x, const Tensor& rstd,
                                                            const OptionalTensor& residual, const OptionalTensor& gate,
                                                            const OptionalTensor& weight, const OptionalTensor& bias,
                                                            const OptionalTensor& dsum, bool mean, bool siluGate,
                                                            bool xIsNormalised) {
    constexpr const char* op = "norm_backward";
    ExpectShape(op, "rstd", rstd, CheckInputs(op, x, residual, gate, weight, bias));
    ExpectShape(op, "dy", dy, x.sym_sizes());
    ExpectShape(op, "dsum", dsum, x.sym_sizes());
    // In x's type, the residual's gradient is dx itself.
    const at::ScalarType residualType = residual.value_or(x).scalar_type();
    const bool splitResidual = residualType != x.scalar_type();
    const Tensor dx = Output(x, x.sym_sizes(), x.scalar_type());
    const Tensor dresidual = Output(x, x.sym_sizes(), residualType, splitResidual);
    const Tensor dgate = Output(x, x.sym_sizes(), x.scalar_type(), gate.has_value());
    const Tensor dweight = GradientOf(weight, x);
    const Tensor dbias = GradientOf(bias, x);
    if (x.is_meta()) return {dx, dresidual, dgate, dweight, dbias};

    const Flattener flat(x);
    const int64_t slices = NormSlices(flat.rows, flat.cols, device::CoresOf(x.device().index()).vector);
    const Tensor weightPartials = PartialsOf(weight, x, slices);
    const Tensor biasPartials = PartialsOf(bias, x, slices);
    MINDSPEED_LAUNCH(aclnnMindspeedNormGrad, flat(dy), flat(x), Dense(rstd).view({flat.rows}), flat(residual),
                     flat(gate), Dense(weight), Dense(bias), flat(dsum), mean, siluGate, xIsNormalised, splitResidual,
                     slices, flat(dx), flat(dresidual, splitResidual), flat(dgate, gate.has_value()), weightPartials,
                     biasPartials);
    SumPartials(weightPartials, dweight);
    SumPartials(biasPartials, dbias);
    return {dx, dresidual, dgate, dweight, dbias};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def(
        "norm_forward(Tensor x, Tensor? residual=None, Tensor? gate=None, Tensor? weight=None, Tensor? bias=None, "
        "float eps=1e-6, bool mean=True, bool silu_gate=True, ScalarType? y_dtype=None, ScalarType? sum_dtype=None, "
        "bool round_sum=False) -> (Tensor y, Tensor rstd, Tensor sum)");
    library.def(
        "norm_backward(Tensor dy, Tensor x, Tensor rstd, Tensor? residual=None, Tensor? gate=None, Tensor? "
        "weight=None, "
        "Tensor? bias=None, Tensor? dsum=None, bool mean=True, bool silu_gate=True, bool x_is_normalised=False) "
        "-> (Tensor dx, Tensor dresidual, Tensor dgate, Tensor dweight, Tensor dbias)");
    Implement<Forward>(library, "norm_forward");
    Implement<Backward>(library, "norm_backward");
}

}  // namespace mindspeed_ops
