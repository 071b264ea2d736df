#include "aclnn_mindspeed_clipped_swiglu.h"
#include "aclnn_mindspeed_clipped_swiglu_grad.h"
#include "operator.h"

namespace mindspeed_ops::swiglu {

// Without `up`, `gate` holds both.
Tensor Forward(const Tensor& gate, const OptionalTensor& up, double alpha, double limit, double upBias) {
    std::vector<c10::SymInt> shape = gate.sym_sizes().vec();
    if (!up) shape.back() /= 2;
    const Tensor y = Output(gate, shape, gate.scalar_type());
    if (!y.is_meta())
        MINDSPEED_LAUNCH(aclnnMindspeedClippedSwiglu, Rows(gate), Rows(up), alpha, limit, upBias, Rows(y));
    return y;
}

std::tuple<Tensor, Tensor> Gradients(const Tensor& dy, const Tensor& gate, const OptionalTensor& up, double alpha,
                                     double limit, double upBias) {
    const Tensor dgate = OutputLike(gate), dup = OutputLike(gate, up.has_value());
    if (dy.is_meta()) return {dgate, dup};
    MINDSPEED_LAUNCH(aclnnMindspeedClippedSwigluGrad, Rows(gate), Rows(up), Rows(dy), alpha, limit, upBias, Rows(dgate),
                     Rows(dup, up.has_value()));
    return {dgate, dup};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"gate", "up"});
}

void Differentiate(Backward& call) {
    call.Give({"gate", "up"}, call.Run("swiglu_backward", {{"dy", call.Upstream(0)}}));
}

Tensor JoinedForward(const Tensor& gateUp, double alpha, double limit, double upBias) {
    return Forward(gateUp, std::nullopt, alpha, limit, upBias);
}

Tensor JoinedGradient(const Tensor& dy, const Tensor& gateUp, double alpha, double limit, double upBias) {
    return std::get<0>(Gradients(dy, gateUp, std::nullopt, alpha, limit, upBias));
}

void RecordJoined(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"gate_up"});
}

void DifferentiateJoined(Backward& call) {
    call.Give({"gate_up"}, call.Run("clipped_swiglu_backward", {{"dy", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, "swiglu",
                    "swiglu_forward(Tensor gate, Tensor up, float alpha, float limit, float up_bias) -> Tensor")
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(library,
                              "swiglu_backward(Tensor dy, Tensor gate, Tensor up, float alpha, float limit, "
                              "float up_bias) -> (Tensor, Tensor)");
    Define<JoinedForward>(library, "clipped_swiglu",
                          "clipped_swiglu_forward(Tensor gate_up, float alpha, float limit, float up_bias) -> Tensor")
        .Differentiated({RecordJoined, DifferentiateJoined});
    DefineBackward<JoinedGradient>(
        library,
        "clipped_swiglu_backward(Tensor dy, Tensor gate_up, float alpha, float limit, float up_bias) -> Tensor");
}

}  // namespace mindspeed_ops::swiglu
