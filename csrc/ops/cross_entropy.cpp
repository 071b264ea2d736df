#include "cross_entropy.h"

#include "aclnn_mindspeed_loss_scale.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

Tensor AsRows(const Tensor& logits, const Tensor& labels) {
    return Dense(logits).view({labels.numel(), logits.size(-1)});
}

std::tuple<Tensor, Tensor, Tensor, Tensor> Forward(const Tensor& logits, const Tensor& labels,
                                                   const OptionalTensor& weights, int64_t ignoreIndex,
                                                   std::string_view reduction) {
    const char* op = weights ? "fused_cross_entropy_loss" : "fused_cross_entropy";
    ExpectShape(op, "labels", labels, LeadingShape(op, "logits", logits));
    ExpectShape(op, "weights", weights, labels.sym_sizes());
    const Losses losses(op, logits, labels, reduction);
    TORCH_CHECK_VALUE(losses.reduces || !weights, op, ": weights need a reduction, got none");
    const Tensor stats = Output(logits, {2, labels.sym_numel()}, at::kFloat);
    if (!logits.is_meta()) {
        CheckLabels(op, labels, logits.size(-1), ignoreIndex);
        losses.Measure(AsRows(logits, labels), Flat(labels), 0, ignoreIndex, stats);
        losses.Reduce(weights);
    }
    return {losses.total, losses.each, losses.divisor, stats};
}

Tensor Backward(const Tensor& logits, const Tensor& labels, const Tensor& stats, const OptionalTensor& weights,
                const OptionalTensor& upstream, const OptionalTensor& divisor, int64_t ignoreIndex) {
    constexpr const char* op = "cross_entropy_backward";
    ExpectShape(op, "labels", labels, LeadingShape(op, "logits", logits));
    ExpectShape(op, "stats", stats, {2, labels.sym_numel()});
    ExpectShape(op, "weights", weights, labels.sym_sizes());
    ExpectShape(op, "upstream", upstream, {});
    ExpectShape(op, "divisor", divisor, {});
    const Tensor dlogits = Output(logits, logits.sym_sizes(), logits.scalar_type());
    if (logits.is_meta()) return dlogits;
    MINDSPEED_LAUNCH(aclnnMindspeedCrossEntropyGrad, AsRows(logits, labels), Flat(labels), Dense(stats), Flat(weights),
                     Flat(upstream), Flat(divisor), ignoreIndex, AsRows(dlogits, labels));
    return dlogits;
}

Tensor Scale(const Tensor& x, const Tensor& upstream, const Tensor& divisor, at::ScalarType type) {
    ExpectShape("loss_scale", "upstream", upstream, {});
    ExpectShape("loss_scale", "divisor", divisor, {});
    const Tensor y = Output(x, x.sym_sizes(), type);
    if (!x.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedLossScale, Flat(x), Flat(upstream), Flat(divisor), Flat(y));
    return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def(
        "cross_entropy_forward(Tensor logits, Tensor labels, Tensor? weights, int ignore_index, str reduction) "
        "-> (Tensor total, Tensor losses, Tensor divisor, Tensor stats)");
    library.def(
        "cross_entropy_backward(Tensor logits, Tensor labels, Tensor stats, Tensor? weights, Tensor? upstream, "
        "Tensor? divisor, int ignore_index) -> Tensor");
    library.def("loss_scale(Tensor x, Tensor upstream, Tensor divisor, ScalarType dtype) -> Tensor");
    Implement<Forward>(library, "cross_entropy_forward");
    Implement<Backward>(library, "cross_entropy_backward");
    Implement<Scale>(library, "loss_scale");
}

}  // namespace mindspeed_ops
