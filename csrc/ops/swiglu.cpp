#include "aclnn_mindspeed_clipped_swiglu.h"
#include "aclnn_mindspeed_clipped_swiglu_grad.h"
#include "operator.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

std::vector<c10::SymInt> ResultShape(const char* op, const Tensor& gateUp) {
    TORCH_CHECK_VALUE(gateUp.dim() > 0 && gateUp.sym_size(-1) % 2 == 0, op, ": gate_up must have shape [...,2*I], got ",
                      gateUp.sym_sizes());
    std::vector<c10::SymInt> shape = gateUp.sym_sizes().vec();
    shape.back() = shape.back() / 2;
    return shape;
}

Tensor AsRows(const Tensor& tensor) {
    return Dense(tensor).view({-1, tensor.size(-1)});
}

Tensor Forward(const Tensor& gateUp, double alpha, double limit, double upBias) {
    const Tensor y = Output(gateUp, ResultShape("clipped_swiglu", gateUp), gateUp.scalar_type());
    if (gateUp.is_meta() || y.numel() == 0) return y;
    MINDSPEED_LAUNCH(aclnnMindspeedClippedSwiglu, AsRows(gateUp), alpha, limit, upBias, AsRows(y));
    return y;
}

Tensor Backward(const Tensor& dy, const Tensor& gateUp, double alpha, double limit, double upBias) {
    constexpr const char* op = "clipped_swiglu_backward";
    ExpectShape(op, "dy", dy, ResultShape(op, gateUp));
    const Tensor dgateUp = Output(gateUp, gateUp.sym_sizes(), gateUp.scalar_type());
    if (gateUp.is_meta() || dy.numel() == 0) return dgateUp;
    MINDSPEED_LAUNCH(aclnnMindspeedClippedSwigluGrad, AsRows(gateUp), AsRows(dy), alpha, limit, upBias,
                     AsRows(dgateUp));
    return dgateUp;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def("clipped_swiglu_forward(Tensor gate_up, float alpha, float limit, float up_bias) -> Tensor");
    library.def(
        "clipped_swiglu_backward(Tensor dy, Tensor gate_up, float alpha, float limit, float up_bias) -> Tensor");
    Implement<Forward>(library, "clipped_swiglu_forward");
    Implement<Backward>(library, "clipped_swiglu_backward");
}

}  // namespace mindspeed_ops
