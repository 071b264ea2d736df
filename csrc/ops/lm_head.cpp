// The LM head and its loss, a chunk of tokens at a time: logits = hidden weight^T, their loss, and then their gradient,
// which two more products turn into those of hidden and weight.
//
// A scalar loss has its gradients summed in the forward, while the logits are at hand, and the backward only scales
// them. A loss for each token cannot, so its backward makes the logits again.
#include <ATen/ops/empty.h>

#include "cross_entropy.h"
#include "module.h"
#include "op_kernel/common/layout.h"

namespace mindspeed_ops::lm_head {

constexpr const char* kOp = "linear_cross_entropy";

// In float16, most of a large vocabulary's probabilities would round to zero before the loss's scale is known. No
// element of the logits' gradient is above 1, so this factor is safe, and it comes off again in float32.
constexpr double kHalfHeadroom = 1 << 15;

void Multiply(const Tensor& a, const Tensor& b, const Tensor& d, bool accumulate = false) {
    static const c10::OperatorHandle gemm = *Kernels().find("gemm")->second.handle;
    torch::jit::Stack stack{a, b, d, c10::IValue(), accumulate};
    gemm.callBoxed(stack);
}

struct Head {
    Tensor hidden;
    Tensor weight;
    Tensor labels;
    int64_t ignoreIndex;
    c10::SymInt chunkSize;

    void Check() const {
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
    const Tensor hidden = Rows(head.hidden), weight = Dense(head.weight).to(type), labels = Flat(head.labels);
    const OptionalTensor ofTokens = Flat(gradients.ofTokens);
    const bool forHidden = gradients.hidden.numel() > 0, forWeight = gradients.weight.numel() > 0;
    const Tensor allLogits = Output(hidden, {chunk, classes}, at::kFloat);
    const Tensor allDlogits = Output(hidden, {chunk, classes}, type, forHidden || forWeight);

    // Without tokens it still goes round once, to zero the weight's gradient.
    for (int64_t first = 0; first < std::max<int64_t>(tokens, 1); first += std::max<int64_t>(chunk, 1)) {
        if (first > 0) HandleSignals();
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
    Gradients sums{Output(hidden, hidden.sym_sizes(), at::kFloat, forHidden),
                   Output(hidden, weight.sym_sizes(), at::kFloat, forWeight)};
    if (!hidden.is_meta()) {
        const bool needsHeadroom = hidden.scalar_type() == at::kHalf && (forHidden || forWeight);
        if (needsHeadroom) sums.upstream = Output(hidden, {}, at::kFloat).fill_(kHalfHeadroom);
        Sweep(head, losses, sums);
        if (needsHeadroom) {
            for (const Tensor& sum : {sums.hidden, sums.weight}) sum.mul_(1 / kHalfHeadroom);
        }
        losses.Reduce(std::nullopt);
    }
    return {losses.total, losses.each, losses.divisor, sums.hidden, sums.weight};
}

std::tuple<Tensor, Tensor> Recompute(const Tensor& hidden, const Tensor& weight, const Tensor& labels,
                                     const OptionalTensor& dlosses, const OptionalTensor& upstream,
                                     const OptionalTensor& divisor, int64_t ignoreIndex, c10::SymInt chunkSize,
                                     bool forHidden, bool forWeight) {
    const Head head{hidden, weight, labels, ignoreIndex, chunkSize};
    head.Check();
    const Gradients gradients{OutputLike(hidden, forHidden), Output(hidden, weight.sym_sizes(), at::kFloat, forWeight),
                              dlosses, upstream, divisor};
    if (!hidden.is_meta()) Sweep(head, Losses(kOp, hidden, labels, "none"), gradients);
    return {gradients.hidden, gradients.weight.to(weight.scalar_type())};
}

void Record(Recording& call) {
    call.Track(call[Reduces(call) ? "total" : "losses"].toTensor());
    if (Reduces(call)) call.Keep({"divisor"});
    const bool hasSums = Reduces(call) && (call["for_hidden"].toBool() || !call.RequiresGrad("hidden")) &&
                         (call["for_weight"].toBool() || !call.RequiresGrad("weight"));
    if (!hasSums) return call.Keep({"hidden", "weight", "labels"});
    call.Keep({"dhidden_of_sum", "dweight_of_sum"});
    // The backward needs only their types.
    for (const char* name : {"hidden", "weight"}) call.Keep(name, at::empty({0}, call[name].toTensor().options()));
    call.KeepDependence();
}

void Differentiate(Backward& call) {
    const OptionalTensor upstream = call.Upstream(0);
    if (!call["labels"].isNone()) {
        return call.Give({"hidden", "weight"}, call.Run("linear_cross_entropy_backward",
                                                        {{"dlosses", Reduces(call) ? std::nullopt : upstream},
                                                         {"upstream", Reduces(call) ? upstream : std::nullopt},
                                                         {"for_hidden", call.Needs("hidden")},
                                                         {"for_weight", call.Needs("weight")}}));
    }
    for (const auto& [name, sum] : {std::pair("hidden", "dhidden_of_sum"), std::pair("weight", "dweight_of_sum")}) {
        if (!call.Needs(name)) continue;
        const at::ScalarType type = call[name].toTensor().scalar_type();
        call.Give({name}, call.Run("loss_scale", {{"x", call[sum]}, {"upstream", upstream}, {"dtype", type}}));
    }
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, kOp,
                    "linear_cross_entropy_forward(Tensor hidden, Tensor weight, Tensor labels, int ignore_index, "
                    "str reduction, SymInt chunk_size, bool for_hidden, bool for_weight) "
                    "-> (Tensor total, Tensor losses, Tensor divisor, Tensor dhidden_of_sum, Tensor dweight_of_sum)")
        .Limits({{"V", 0, kMaxMatrixCols}, {"H", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Recompute>(
        library,
        "linear_cross_entropy_backward(Tensor hidden, Tensor weight, Tensor labels, Tensor? dlosses, "
        "Tensor? upstream, Tensor? divisor, int ignore_index, SymInt chunk_size, bool for_hidden, bool for_weight) "
        "-> (Tensor, Tensor)");
}

}  // namespace mindspeed_ops::lm_head
