#include "aclnn_mindspeed_geglu.h"
#include "aclnn_mindspeed_geglu_grad.h"
#include "operator.h"

namespace mindspeed_ops::geglu {

Tensor Forward(const Tensor& gate, const Tensor& up) {
    const Tensor y = OutputLike(gate);
    if (!y.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedGeglu, Rows(gate), Rows(up), Rows(y));
    return y;
}

std::tuple<Tensor, Tensor> Gradients(const Tensor& dy, const Tensor& gate, const Tensor& up) {
    const Tensor dgate = OutputLike(gate), dup = OutputLike(gate);
    if (!dy.is_meta())
        MINDSPEED_LAUNCH(aclnnMindspeedGegluGrad, Rows(gate), Rows(up), Rows(dy), Rows(dgate), Rows(dup));
    return {dgate, dup};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"gate", "up"});
}

void Differentiate(Backward& call) {
    call.Give({"gate", "up"}, call.Run("geglu_backward", {{"dy", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, "geglu", "geglu_forward(Tensor gate, Tensor up) -> Tensor")
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(library, "geglu_backward(Tensor dy, Tensor gate, Tensor up) -> (Tensor, Tensor)");
}

}  // namespace mindspeed_ops::geglu
