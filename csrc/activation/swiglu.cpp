#include "aclnn_mindspeed_clipped_swiglu.h"
#include "aclnn_mindspeed_clipped_swiglu_grad.h"
#include "operator.h"

namespace mindspeed_ops::swiglu {

Tensor Forward(const Tensor& gateUp, double alpha, double limit, double upBias) {
    std::vector<c10::SymInt> shape = gateUp.sym_sizes().vec();
    shape.back() /= 2;
    const Tensor y = Output(gateUp, shape, gateUp.scalar_type());
    if (!y.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedClippedSwiglu, Rows(gateUp), alpha, limit, upBias, Rows(y));
    return y;
}

Tensor Gradient(const Tensor& dy, const Tensor& gateUp, double alpha, double limit, double upBias) {
    const Tensor dgateUp = OutputLike(gateUp);
    if (dy.is_meta()) return dgateUp;
    MINDSPEED_LAUNCH(aclnnMindspeedClippedSwigluGrad, Rows(gateUp), Rows(dy), alpha, limit, upBias, Rows(dgateUp));
    return dgateUp;
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"gate_up"});
}

void Differentiate(Backward& call) {
    call.Give({"gate_up"}, call.Run("clipped_swiglu_backward", {{"dy", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, "clipped_swiglu",
                    "clipped_swiglu_forward(Tensor gate_up, float alpha, float limit, float up_bias) -> Tensor")
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradient>(
        library,
        "clipped_swiglu_backward(Tensor dy, Tensor gate_up, float alpha, float limit, float up_bias) -> Tensor");
}

}  // namespace mindspeed_ops::swiglu
