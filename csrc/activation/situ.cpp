#include "aclnn_mindspeed_situ_glu.h"
#include "aclnn_mindspeed_situ_glu_grad.h"
#include "operator.h"

namespace mindspeed_ops::situ {

// The kernels divide by a bound, and take a linear_beta of zero for none.
void CheckBounds(double beta, std::optional<double> linearBeta) {
    for (const double bound : {beta, linearBeta.value_or(1)})
        TORCH_CHECK_VALUE(bound > 0, "situ_glu: beta and linear_beta must be above zero, got ", bound);
}

Tensor Forward(const Tensor& gateUp, double beta, std::optional<double> linearBeta) {
    CheckBounds(beta, linearBeta);
    std::vector<c10::SymInt> shape = gateUp.sym_sizes().vec();
    shape.back() /= 2;
    const Tensor y = Output(gateUp, shape, gateUp.scalar_type());
    if (!y.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedSituGlu, Rows(gateUp), beta, linearBeta.value_or(0), Rows(y));
    return y;
}

Tensor Gradient(const Tensor& dy, const Tensor& gateUp, double beta, std::optional<double> linearBeta) {
    CheckBounds(beta, linearBeta);
    const Tensor dgateUp = OutputLike(gateUp);
    if (dy.is_meta()) return dgateUp;
    MINDSPEED_LAUNCH(aclnnMindspeedSituGluGrad, Rows(gateUp), Rows(dy), beta, linearBeta.value_or(0), Rows(dgateUp));
    return dgateUp;
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"gate_up"});
}

void Differentiate(Backward& call) {
    call.Give({"gate_up"}, call.Run("situ_glu_backward", {{"dy", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, "situ_glu", "situ_glu_forward(Tensor gate_up, float beta, float? linear_beta) -> Tensor")
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradient>(library,
                             "situ_glu_backward(Tensor dy, Tensor gate_up, float beta, float? linear_beta) -> Tensor");
}

}  // namespace mindspeed_ops::situ
