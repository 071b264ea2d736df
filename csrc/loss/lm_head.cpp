// The cross entropy of an LM head, as a row function of head_chunks.h.
//
// A scalar loss has its gradients summed in the forward, while the logits are at hand, and the backward only scales
// them. A loss for each token cannot, so its backward makes the logits again.
//
// With `defer`, the forward keeps the logits' gradient of all the tokens, and returns that as `dweight_of_sum`. The
// backward makes the weight's gradient from it in one product, already scaled and rounded. The backward of a scalar
// loss never reads the weight, which FSDP or an offloader may have freed by then.
#include <ATen/ops/empty.h>

#include "cross_entropy.h"
#include "head_chunks.h"
#include "op_kernel/loss/tiling.h"

namespace mindspeed_ops::lm_head {

constexpr const char* kOp = "linear_cross_entropy";

// In float16, most of a large vocabulary's probabilities would round to zero before the loss's scale is known. No
// element of the logits' gradient is above 1, so this factor is safe, and it comes off again in float32.
constexpr double kHalfHeadroom = 1 << 15;

struct Head {
    Tensor hidden;
    Tensor weight;
    Tensor labels;
    int64_t ignoreIndex;
    int64_t chunkSize;
    Vocabulary vocabulary;
};

void CheckChunkSize(const c10::SymInt& chunkSize) {
    TORCH_CHECK_VALUE(chunkSize > 0, kOp, ": chunk_size must be above zero, got ", chunkSize);
}

// The factors are those of MindspeedCrossEntropyGrad, or just a `constant`.
struct Gradients : HeadGradients {
    double constant = 0;
    OptionalTensor ofTokens = {};
    OptionalTensor upstream = {};
    OptionalTensor divisor = {};
};

void CrossEntropyOfHead(const Head& head, const Losses& losses, const Gradients& gradients) {
    const Vocabulary& vocabulary = head.vocabulary;
    vocabulary.Check(head.labels, head.ignoreIndex);
    const Tensor labels = Flat(head.labels);
    const OptionalTensor ofTokens = Flat(gradients.ofTokens);
    const bool inOneLaunch = gradients.constant != 0 && head.weight.size(0) > kMaxShortRow && !vocabulary.IsSharded();
    OptionalTensor upstream = Flat(gradients.upstream);
    if (gradients.constant > 1 && !inOneLaunch) upstream = Output(labels, {1}, at::kFloat).fill_(gradients.constant);

    const auto ofRows = [&](int64_t first, const Tensor& logits, const OptionalTensor& dlogits) {
        const auto own = [&](const Tensor& tensor) { return tensor.narrow(0, first, logits.size(0)); };
        const Tensor stats = Output(logits, {2, logits.size(0)}, at::kFloat);
        const bool fuses = dlogits && inOneLaunch;
        losses.Measure(logits, own(labels), first, head.ignoreIndex, vocabulary, stats, fuses ? dlogits : std::nullopt,
                       fuses ? gradients.constant : 0);
        if (!dlogits || fuses) return;
        MINDSPEED_LAUNCH(aclnnMindspeedCrossEntropyGrad, logits, own(labels), stats,
                         ofTokens ? own(*ofTokens) : ofTokens, upstream, Flat(gradients.divisor), head.ignoreIndex,
                         vocabulary.first, vocabulary.all, *dlogits);
    };
    ForEachChunk(kOp, head.hidden, head.weight, labels.numel(), head.chunkSize, gradients, ofRows);
    vocabulary.SumInPlace(gradients.hidden);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> Forward(const Tensor& hidden, const Tensor& weight,
                                                           const Tensor& labels, int64_t ignoreIndex,
                                                           std::string_view reduction, c10::SymInt chunkSize,
                                                           bool forHidden, bool forWeight, GroupName group,
                                                           int64_t rank, int64_t ranks, bool defer) {
    CheckChunkSize(chunkSize);
    const Losses losses(kOp, hidden, labels, reduction);
    const bool needsHeadroom = hidden.scalar_type() == at::kHalf && (forHidden || forWeight);
    const bool defers = defer && forWeight;
    const Gradients sums{{Output(hidden, hidden.sym_sizes(), at::kFloat, forHidden),
                          defers ? Output(hidden, {labels.sym_numel(), weight.sym_size(0)}, hidden.scalar_type())
                                 : Output(hidden, weight.sym_sizes(), at::kFloat, forWeight),
                          defers},
                         needsHeadroom ? kHalfHeadroom : 1};
    if (!hidden.is_meta()) {
        const Vocabulary vocabulary(kOp, weight.size(0), rank, ranks, group);
        CrossEntropyOfHead({hidden, weight, labels, ignoreIndex, chunkSize.expect_int(), vocabulary}, losses, sums);
        if (needsHeadroom) sums.hidden.mul_(1 / kHalfHeadroom);
        if (needsHeadroom && !defers) sums.weight.mul_(1 / kHalfHeadroom);
        losses.Reduce(std::nullopt);
    }
    return {losses.total, losses.each, losses.divisor, sums.hidden, sums.weight};
}

// From the `dlogits` that a forward has kept.
Tensor WeightGradient(const Tensor& hidden, const Tensor& dlogits, const Tensor& upstream, const Tensor& divisor,
                      at::ScalarType type) {
    constexpr const char* op = "linear_cross_entropy_weight_backward";
    TORCH_CHECK_VALUE(type == hidden.scalar_type() || type == at::kFloat, op,
                      ": dtype must be float32 or that of hidden, got ", type);
    const Tensor dweight = Output(hidden, {dlogits.sym_size(1), hidden.sym_size(-1)}, type);
    if (hidden.is_meta()) return dweight;
    gemm::Gemm product{Dense(dlogits).t(), Rows(hidden), dweight};
    TORCH_CHECK_VALUE(dlogits.size(0) == product.b.size(0), op, ": dlogits must have ", product.b.size(0),
                      " rows, got ", dlogits.size(0));
    product.multiplier = Flat(upstream);
    product.divisor = Flat(hidden.scalar_type() == at::kHalf ? divisor.clone().mul_(kHalfHeadroom) : divisor);
    gemm::Run(kOp, {product});
    return dweight;
}

std::tuple<Tensor, Tensor> Recompute(const Tensor& hidden, const Tensor& weight, const Tensor& labels,
                                     const OptionalTensor& dlosses, const OptionalTensor& upstream,
                                     const OptionalTensor& divisor, int64_t ignoreIndex, c10::SymInt chunkSize,
                                     bool forHidden, bool forWeight, GroupName group, int64_t rank, int64_t ranks) {
    CheckChunkSize(chunkSize);
    // The ranks' parts are added up before they are rounded.
    const Tensor dhidden = Output(hidden, hidden.sym_sizes(), ranks > 1 ? at::kFloat : hidden.scalar_type(), forHidden);
    const Tensor dweight = Output(hidden, weight.sym_sizes(), at::kFloat, forWeight);
    if (!hidden.is_meta()) {
        const Vocabulary vocabulary(kOp, weight.size(0), rank, ranks, group);
        CrossEntropyOfHead({hidden, weight, labels, ignoreIndex, chunkSize.expect_int(), vocabulary},
                           Losses(kOp, hidden, labels, "none"), {{dhidden, dweight}, 0, dlosses, upstream, divisor});
    }
    return {dhidden.to(hidden.scalar_type()), dweight.to(weight.scalar_type())};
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
    if (call["defer"].toBool()) call.Keep({"hidden"});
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
        const bool isDeferred = call["defer"].toBool() && name == std::string_view("weight");
        call.Give({name},
                  call.Run(isDeferred ? "linear_cross_entropy_weight_backward" : "loss_scale",
                           {{isDeferred ? "dlogits" : "x", call[sum]}, {"upstream", upstream}, {"dtype", type}}));
    }
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, kOp,
                    "linear_cross_entropy_forward(Tensor hidden, Tensor weight, Tensor labels, int ignore_index, "
                    "str reduction, SymInt chunk_size, bool for_hidden, bool for_weight, "
                    "str? group=None, int rank=0, int ranks=1, bool defer=False) "
                    "-> (Tensor total, Tensor losses, Tensor divisor, Tensor dhidden_of_sum, Tensor dweight_of_sum)")
        .Limits({{"V", 0, kMaxMatrixCols}, {"H", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Recompute>(
        library,
        "linear_cross_entropy_backward(Tensor hidden, Tensor weight, Tensor labels, Tensor? dlosses, "
        "Tensor? upstream, Tensor? divisor, int ignore_index, SymInt chunk_size, bool for_hidden, bool for_weight, "
        "str? group=None, int rank=0, int ranks=1) -> (Tensor, Tensor)");
    DefineBackward<WeightGradient>(
        library,
        "linear_cross_entropy_weight_backward(Tensor hidden, Tensor dlogits, Tensor upstream, "
        "Tensor divisor, ScalarType dtype) -> Tensor");
}

}  // namespace mindspeed_ops::lm_head
