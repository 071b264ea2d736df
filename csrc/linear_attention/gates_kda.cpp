#include "aclnn_mindspeed_kda_gate.h"
#include "aclnn_mindspeed_kda_gate_grad.h"
#include "op_host/common/slices.h"
#include "op_kernel/linear_attention/gates/tiling.h"
#include "partials.h"

namespace mindspeed_ops::kda_gate {

// [..., H, K] as a dense [tokens, H, K].
Tensor Tokens(const Tensor& tensor) {
    return Dense(tensor).view(
        {c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 2)), tensor.size(-2), tensor.size(-1)});
}

int64_t Strips(const Tensor& tokens) {
    return CeilDiv(tokens.size(2), kNarrowCols);
}

// The fewest slices of the tokens that, times the strips of all heads, divide evenly among the cores.
int64_t Slices(const Tensor& tokens) {
    const int64_t cores = device::CoresOfStream(tokens.device().index()).vector;
    return NormSlices(tokens.size(0), tokens.size(2), cores / std::gcd(cores, tokens.size(1) * Strips(tokens)));
}

int64_t FormOf(std::optional<double> bound) {
    return bound ? kBoundedGate : kSoftplusGate;
}

Tensor Forward(const Tensor& g, const OptionalTensor& aLog, const OptionalTensor& dtBias, std::optional<double> bound,
               at::ScalarType outputType) {
    const Tensor y = Output(g, g.sym_sizes(), outputType);
    if (g.is_meta()) return y;
    const Tensor tokens = Tokens(g);
    MINDSPEED_LAUNCH(aclnnMindspeedKdaGate, tokens, Dense(aLog), Dense(dtBias), FormOf(bound), bound.value_or(0),
                     Slices(tokens), Tokens(y));
    return y;
}

std::tuple<Tensor, Tensor, Tensor> Gradients(const Tensor& dy, const Tensor& g, const OptionalTensor& aLog,
                                             const OptionalTensor& dtBias, std::optional<double> bound) {
    const Tensor dg = OutputLike(g), daLog = GradientOf(aLog, g), ddtBias = GradientOf(dtBias, g);
    if (g.is_meta()) return {dg, daLog, ddtBias};

    const Tensor tokens = Tokens(g);
    const int64_t slices = Slices(tokens);
    const Tensor aLogPartials = PartialsOf(aLog, g, Strips(tokens) * slices);
    const Tensor dtBiasPartials = PartialsOf(dtBias, g, slices);
    MINDSPEED_LAUNCH(aclnnMindspeedKdaGateGrad, tokens, Dense(aLog), Dense(dtBias), Tokens(dy), FormOf(bound),
                     bound.value_or(0), slices, Tokens(dg), aLogPartials, dtBiasPartials);
    SumPartials(aLogPartials, daLog);
    SumPartials(dtBiasPartials, ddtBias);
    return {dg, daLog, ddtBias};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"g", "A_log", "dt_bias"});
}

void Differentiate(Backward& call) {
    call.Give({"g", "A_log", "dt_bias"}, call.Run("kda_gate_backward", {{"dy", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, "fused_kda_gate",
                    "kda_gate_forward(Tensor g, Tensor? A_log, Tensor? dt_bias, float? lower_bound, "
                    "ScalarType output_dtype) -> Tensor")
        .Limits({{"H*K", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(library,
                              "kda_gate_backward(Tensor dy, Tensor g, Tensor? A_log, Tensor? dt_bias, "
                              "float? lower_bound) -> (Tensor dg, Tensor dA_log, Tensor ddt_bias)");
}

}  // namespace mindspeed_ops::kda_gate
