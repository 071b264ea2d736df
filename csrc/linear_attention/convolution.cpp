#include "aclnn_mindspeed_causal_conv1d.h"
#include "aclnn_mindspeed_causal_conv1d_grad.h"
#include "op_host/common/slices.h"
#include "op_kernel/linear_attention/convolution/tiling.h"
#include "partials.h"

namespace mindspeed_ops::convolution {

Tensor State(const Tensor& x, const Tensor& weight, const OptionalTensor& cuSeqlens, bool wanted) {
    return Output(x, {CountSequences(x, cuSeqlens), x.sym_size(2), weight.sym_size(0)}, x.scalar_type(), wanted);
}

std::tuple<Tensor, Tensor> Forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                   const OptionalTensor& residual, const OptionalTensor& initialState,
                                   const OptionalTensor& cuSeqlens, bool silu, bool keepFinalState,
                                   const OptionalTensor& seqIdx) {
    const Tensor y = OutputLike(x);
    const Tensor finalState = State(x, weight, cuSeqlens, keepFinalState);
    if (x.is_meta()) return {y, finalState};

    MINDSPEED_LAUNCH(aclnnMindspeedCausalConv1d, Dense(x), Dense(weight), Dense(bias), Dense(initialState),
                     Dense(cuSeqlens), Dense(seqIdx), Dense(residual), silu, keepFinalState, y, finalState);
    return {y, finalState};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> Gradients(const Tensor& dy, const OptionalTensor& dfinal, const Tensor& x,
                                                     const Tensor& weight, const OptionalTensor& bias,
                                                     const OptionalTensor& initialState,
                                                     const OptionalTensor& cuSeqlens, bool silu,
                                                     const OptionalTensor& seqIdx) {
    const Tensor dx = OutputLike(x);
    const Tensor dweight = GradientOf(weight, x);
    const Tensor dbias = GradientOf(bias, x);
    const Tensor dinitial = State(x, weight, cuSeqlens, initialState.has_value());
    if (x.is_meta()) return {dx, dweight, dbias, dinitial};

    const int64_t slices =
        ConvSlices(x.size(0) * x.size(1), x.size(2), device::CoresOfStream(x.device().index()).vector);
    const Tensor weightPartials = PartialsOf(weight, x, slices);
    const Tensor biasPartials = PartialsOf(bias, x, slices);
    MINDSPEED_LAUNCH(aclnnMindspeedCausalConv1dGrad, Dense(x), Dense(weight), Dense(bias), Dense(initialState),
                     Dense(cuSeqlens), Dense(seqIdx), Dense(dy), Dense(dfinal), silu, slices, dx, weightPartials,
                     biasPartials, dinitial);
    SumPartials(weightPartials, dweight);
    SumPartials(biasPartials, dbias);
    return {dx, dweight, dbias, dinitial};
}

void Record(Recording& call) {
    call.Track(call["y"].toTensor());
    if (call["keep_final_state"].toBool()) call.Track(call["final_state"].toTensor());
    call.Keep({"x", "weight", "bias", "initial_state", "cu_seqlens", "seq_idx"});
}

void Differentiate(Backward& call) {
    const Tensor dy = call.UpstreamOrZeros(0, call["x"].toTensor());
    call.Give({"x", "weight", "bias", "initial_state"},
              call.Run("causal_conv1d_backward", {{"dy", dy}, {"dfinal", call.Upstream(1)}}));
    call.Give({"residual"}, dy);
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(
        library, "causal_conv1d",
        "causal_conv1d_forward(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None, "
        "Tensor? initial_state=None, Tensor? cu_seqlens=None, bool silu=False, bool keep_final_state=False, "
        "Tensor? seq_idx=None) -> (Tensor y, Tensor final_state)")
        .Limits({{"W", 1, kMaxTaps}, {"D", 0, kMaxConvChannels}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(
        library,
        "causal_conv1d_backward(Tensor dy, Tensor? dfinal, Tensor x, Tensor weight, Tensor? bias=None, "
        "Tensor? initial_state=None, Tensor? cu_seqlens=None, bool silu=False, Tensor? seq_idx=None) "
        "-> (Tensor dx, Tensor dweight, Tensor dbias, Tensor dinitial)");
}

}  // namespace mindspeed_ops::convolution
