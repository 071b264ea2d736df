#include "aclnn_mindspeed_causal_conv1d.h"
#include "aclnn_mindspeed_causal_conv1d_grad.h"
#include "op_host/common/slices.h"
#include "partials.h"
#include "sequences.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

// Returns the shape of a state.
std::vector<c10::SymInt> CheckInputs(const char* op, const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                     const OptionalTensor& initialState, const OptionalTensor& cuSeqlens) {
    ExpectDims(op, "x", x, 3);
    ExpectDims(op, "weight", weight, 2);
    const c10::SymInt channels = x.sym_size(2);
    const std::vector<c10::SymInt> state{CountSequences(op, x, cuSeqlens), channels, weight.sym_size(0)};
    ExpectShape(op, "weight", weight, {weight.sym_size(0), channels});
    ExpectShape(op, "bias", bias, channels);
    ExpectShape(op, "initial_state", initialState, state);
    return state;
}

std::tuple<Tensor, Tensor> Forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                   const OptionalTensor& residual, const OptionalTensor& initialState,
                                   const OptionalTensor& cuSeqlens, bool silu, bool keepFinalState) {
    constexpr const char* op = "causal_conv1d";
    const auto state = CheckInputs(op, x, weight, bias, initialState, cuSeqlens);
    ExpectShape(op, "residual", residual, x.sym_sizes());
    const Tensor y = Output(x, x.sym_sizes(), x.scalar_type());
    const Tensor finalState = Output(x, state, x.scalar_type(), keepFinalState);
    if (x.is_meta()) return {y, finalState};

    MINDSPEED_LAUNCH(aclnnMindspeedCausalConv1d, Dense(x), Dense(weight), Dense(bias), Dense(initialState),
                     Dense(cuSeqlens), Dense(residual), silu, keepFinalState, y, finalState);
    return {y, finalState};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> Backward(const Tensor& dy, const OptionalTensor& dfinal, const Tensor& x,
                                                    const Tensor& weight, const OptionalTensor& bias,
                                                    const OptionalTensor& initialState, const OptionalTensor& cuSeqlens,
                                                    bool silu) {
    constexpr const char* op = "causal_conv1d_backward";
    const auto state = CheckInputs(op, x, weight, bias, initialState, cuSeqlens);
    ExpectShape(op, "dy", dy, x.sym_sizes());
    ExpectShape(op, "dfinal", dfinal, state);
    const Tensor dx = Output(x, x.sym_sizes(), x.scalar_type());
    const Tensor dweight = GradientOf(weight, x);
    const Tensor dbias = GradientOf(bias, x);
    const Tensor dinitial = Output(x, state, x.scalar_type(), initialState.has_value());
    if (x.is_meta()) return {dx, dweight, dbias, dinitial};

    const int64_t slices = ConvSlices(x.size(0) * x.size(1), x.size(2), device::CoresOf(x.device().index()).vector);
    const Tensor weightPartials = PartialsOf(weight, x, slices);
    const Tensor biasPartials = PartialsOf(bias, x, slices);
    MINDSPEED_LAUNCH(aclnnMindspeedCausalConv1dGrad, Dense(x), Dense(weight), Dense(bias), Dense(initialState),
                     Dense(cuSeqlens), Dense(dy), Dense(dfinal), silu, slices, dx, weightPartials, biasPartials,
                     dinitial);
    SumPartials(weightPartials, dweight);
    SumPartials(biasPartials, dbias);
    return {dx, dweight, dbias, dinitial};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def(
        "causal_conv1d_forward(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None, "
        "Tensor? initial_state=None, Tensor? cu_seqlens=None, bool silu=False, bool keep_final_state=False) "
        "-> (Tensor y, Tensor final_state)");
    library.def(
        "causal_conv1d_backward(Tensor dy, Tensor? dfinal, Tensor x, Tensor weight, Tensor? bias=None, "
        "Tensor? initial_state=None, Tensor? cu_seqlens=None, bool silu=False) "
        "-> (Tensor dx, Tensor dweight, Tensor dbias, Tensor dinitial)");
    Implement<Forward>(library, "causal_conv1d_forward");
    Implement<Backward>(library, "causal_conv1d_backward");
}

}  // namespace mindspeed_ops
