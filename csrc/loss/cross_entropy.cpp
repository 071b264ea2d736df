#include "cross_entropy.h"

namespace mindspeed_ops::loss::cross_entropy {

std::tuple<Tensor, Tensor, Tensor, Tensor> Forward(const Tensor& logits, const Tensor& labels,
                                                   const OptionalTensor& weights, int64_t ignoreIndex,
                                                   std::string_view reduction, GroupName group, int64_t rank,
                                                   int64_t ranks) {
    const char* op = weights ? "fused_cross_entropy_loss" : "fused_cross_entropy";
    const Losses losses(op, logits, labels, reduction);
    TORCH_CHECK_VALUE(losses.reduces || !weights, op, ": weights need a reduction, got none");
    const Tensor stats = Output(logits, {2, labels.sym_numel()}, at::kFloat);
    if (!logits.is_meta()) {
        const Vocabulary vocabulary(op, logits.size(-1), rank, ranks, group);
        vocabulary.Check(labels, ignoreIndex);
        losses.Measure(Logits(logits), {Flat(labels), 1, ignoreIndex, vocabulary}, 0, stats);
        losses.Reduce(weights);
    }
    return {losses.total, losses.each, losses.divisor, stats};
}

Tensor Gradient(const Tensor& logits, const Tensor& labels, const Tensor& stats, const OptionalTensor& weights,
                const OptionalTensor& upstream, const OptionalTensor& divisor, int64_t ignoreIndex, int64_t rank,
                int64_t ranks) {
    TORCH_CHECK_VALUE(stats.sym_size(1) == labels.sym_numel(), "cross_entropy_backward: stats must have shape [2, ",
                      labels.sym_numel(), "], got ", stats.sym_sizes());
    const Tensor dlogits = OutputLike(logits);
    if (logits.is_meta()) return dlogits;
    const Vocabulary vocabulary("cross_entropy_backward", logits.size(-1), rank, ranks);
    DifferentiateLosses(Logits(logits), {Flat(labels), 1, ignoreIndex, vocabulary}, Dense(stats), Flat(weights),
                        Flat(upstream), Flat(divisor), {Rows(dlogits)});
    return dlogits;
}

void Record(Recording& call) {
    call.Track(call[Reduces(call) ? "total" : "losses"].toTensor());
    call.Keep({"logits", "labels", "weights", "stats"});
    if (Reduces(call)) call.Keep({"divisor"});
    if (!call.RequiresGrad("weights")) return;
    call.Keep({"losses"});
    call.KeepDependence();
}

void Differentiate(Backward& call) {
    const OptionalTensor upstream = call.Upstream(0);
    if (call.Needs("logits")) {
        call.Give({"logits"}, Reduces(call)
                                  ? call.Run("cross_entropy_backward", {{"upstream", upstream}})
                                  : call.Run("cross_entropy_backward", {{"weights", upstream}, {"upstream", {}}}));
    }
    if (call.Needs("weights")) {
        call.Give({"weights"},
                  call.Run("loss_scale", {{"x", call["losses"]}, {"upstream", upstream}, {"dtype", at::kFloat}}));
    }
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(
        library, "fused_cross_entropy",
        "cross_entropy_forward(Tensor logits, Tensor labels, Tensor? weights, int ignore_index, str reduction, "
        "str? group=None, int rank=0, int ranks=1) -> (Tensor total, Tensor losses, Tensor divisor, Tensor stats)")
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradient>(
        library,
        "cross_entropy_backward(Tensor logits, Tensor labels, Tensor stats, Tensor? weights, Tensor? upstream, "
        "Tensor? divisor, int ignore_index, int rank=0, int ranks=1) -> Tensor");
    DefineBackward<Scale>(library, "loss_scale(Tensor x, Tensor upstream, Tensor divisor, ScalarType dtype) -> Tensor");
}

}  // namespace mindspeed_ops::loss::cross_entropy
