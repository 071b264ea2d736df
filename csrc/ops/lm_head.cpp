// The LM head and its loss, a chunk of tokens at a time: logits = hidden weight^T, their loss, and then their gradient,
// which two more products turn into those of hidden and weight.
//
// A scalar loss has its gradients summed in the forward, while the logits are at hand, and the backward only scales
// them. A loss for each token cannot, so its backward makes the logits again.
#include <ATen/core/dispatch/Dispatcher.h>

#include "cross_entropy.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

constexpr const char* kOp = "linear_cross_entropy";

void Multiply(const Tensor& a, const Tensor& b, const Tensor& d, bool accumulate = false) {
    using Signature = void(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&, bool);
    static const auto gemm =
        c10::Dispatcher::singleton().findSchemaOrThrow("mindspeed_ops::gemm", "").typed<Signature>();
    gemm.call(a, b, d, std::nullopt, accumulate);
}

struct Head {
    Tensor hidden;
    Tensor weight;
    Tensor labels;
    int64_t ignoreIndex;
    c10::SymInt chunkSize;

    void Check() const {
        ExpectShape(kOp, "labels", labels, LeadingShape(kOp, "hidden", hidden));
        ExpectDims(kOp, "weight", weight, 2);
        ExpectShape(kOp, "weight", weight, {weight.sym_size(0), hidden.sym_size(-1)});
        TORCH_CHECK_VALUE(chunkSize > 0, kOp, ": chunk_size must be above zero, got ", chunkSize);
        if (!hidden.is_meta()) CheckLabels(kOp, labels, weight.size(0), ignoreIndex);
    }
};

// One that is not wanted has no elements. The factors are those of MindspeedCrossEntropyGrad.
struct Gradients {
    Tensor hidden;
    Tensor weight;
    OptionalTensor ofTokens = {};
    OptionalTensor upstream = {};
    OptionalTensor divisor = {};
};

void Sweep(const Head& head, const Losses& losses, const Gradients& gradients) {
    const int64_t tokens = head.labels.numel(), classes = head.weight.size(0), width = head.weight.size(1);
    const int64_t chunk = std::min(head.chunkSize.expect_int(), tokens);
    const at::ScalarType type = head.hidden.scalar_type();
    const Tensor hidden = Dense(head.hidden).view({tokens, width}), weight = Dense(head.weight).to(type),
                 labels = Flat(head.labels);
    const OptionalTensor ofTokens = Flat(gradients.ofTokens);
    const bool forHidden = gradients.hidden.numel() > 0, forWeight = gradients.weight.numel() > 0;
    const Tensor allLogits = Output(hidden, {chunk, classes}, at::kFloat);
    const Tensor allDlogits = Output(hidden, {chunk, classes}, type, forHidden || forWeight);

    // Without tokens it still goes round once, to zero the weight's gradient.
    for (int64_t first = 0; first < std::max<int64_t>(tokens, 1); first += std::max<int64_t>(chunk, 1)) {
        const int64_t rows = std::min(chunk, tokens - first);
        const auto own = [&](const Tensor& tensor) { return tensor.narrow(0, first, rows); };
        const Tensor logits = allLogits.narrow(0, 0, rows), stats = Output(hidden, {2, rows}, at::kFloat);
        Multiply(own(hidden), weight.t(), logits);
        losses.Measure(logits, own(labels), first, head.ignoreIndex, stats);
        if (!forHidden && !forWeight) continue;
        const Tensor dlogits = allDlogits.narrow(0, 0, rows);
        MINDSPEED_LAUNCH(aclnnMindspeedCrossEntropyGrad, logits, own(labels), stats,
                         ofTokens ? own(*ofTokens) : ofTokens, Flat(gradients.upstream), Flat(gradients.divisor),
                         head.ignoreIndex, dlogits);
        if (forHidden) Multiply(dlogits, weight, own(gradients.hidden.view({tokens, width})));
        if (forWeight) Multiply(dlogits.t(), own(hidden), gradients.weight, first > 0);
    }
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> Forward(const Tensor& hidden, const Tensor& weight,
                                                           const Tensor& labels, int64_t ignoreIndex,
                                                           std::string_view reduction, c10::SymInt chunkSize,
                                                           bool forHidden, bool forWeight) {
    const Head head{hidden, weight, labels, ignoreIndex, chunkSize};
    head.Check();
    const Losses losses(kOp, hidden, labels, reduction);
    const Gradients sums{Output(hidden, hidden.sym_sizes(), at::kFloat, forHidden),
                         Output(hidden, weight.sym_sizes(), at::kFloat, forWeight)};
    if (!hidden.is_meta()) {
        Sweep(head, losses, sums);
        losses.Reduce(std::nullopt);
    }
    return {losses.total, losses.each, losses.divisor, sums.hidden, sums.weight};
}

std::tuple<Tensor, Tensor> Backward(const Tensor& hidden, const Tensor& weight, const Tensor& labels,
                                    const OptionalTensor& dlosses, const OptionalTensor& upstream,
                                    const OptionalTensor& divisor, int64_t ignoreIndex, c10::SymInt chunkSize,
                                    bool forHidden, bool forWeight) {
    const Head head{hidden, weight, labels, ignoreIndex, chunkSize};
    head.Check();
    ExpectShape(kOp, "dlosses", dlosses, labels.sym_sizes());
    ExpectShape(kOp, "upstream", upstream, {});
    ExpectShape(kOp, "divisor", divisor, {});
    const Gradients gradients{Output(hidden, hidden.sym_sizes(), hidden.scalar_type(), forHidden),
                              Output(hidden, weight.sym_sizes(), at::kFloat, forWeight), dlosses, upstream, divisor};
    if (!hidden.is_meta()) Sweep(head, Losses(kOp, hidden, labels, "none"), gradients);
    return {gradients.hidden, gradients.weight.to(weight.scalar_type())};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def(
        "linear_cross_entropy_forward(Tensor hidden, Tensor weight, Tensor labels, int ignore_index, str reduction, "
        "SymInt chunk_size, bool for_hidden, bool for_weight) "
        "-> (Tensor total, Tensor losses, Tensor divisor, Tensor dhidden_of_sum, Tensor dweight_of_sum)");
    library.def(
        "linear_cross_entropy_backward(Tensor hidden, Tensor weight, Tensor labels, Tensor? dlosses, Tensor? upstream, "
        "Tensor? divisor, int ignore_index, SymInt chunk_size, bool for_hidden, bool for_weight) -> (Tensor, Tensor)");
    Implement<Forward>(library, "linear_cross_entropy_forward");
    Implement<Backward>(library, "linear_cross_entropy_backward");
}

}  // namespace mindspeed_ops
