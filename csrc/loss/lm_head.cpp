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

namespace mindspeed_ops::loss::lm_head {

constexpr const char* kOp = "linear_cross_entropy";

// In float16, most of a large vocabulary's probabilities would round to zero before the loss's scale is known. So the
// logits' gradient is first multiplied by this, which takes its largest possible element to 2^15. It comes off again in
// float32.
double Headroom(const Tensor& hidden, double logitScale) {
    return hidden.scalar_type() == at::kHalf ? (1 << 15) / logitScale : 1;
}

// The factors of the logits' gradient: those of MindspeedCrossEntropyGrad, or just a `constant`.
struct Factors {
    double constant = 0;
    OptionalTensor ofTokens = {};
    OptionalTensor upstream = {};
    OptionalTensor divisor = {};
};

void CrossEntropyOfHead(const Head& head, const Targets& targets, const Losses& losses, const HeadGradients& gradients,
                        const Factors& factors) {
    targets.vocabulary.Check(*targets.labels, targets.ignoreIndex);
    const bool isConstant = factors.constant != 0;
    const bool inOneLaunch = isConstant && head.Classes() > kMaxShortRow && !targets.vocabulary.IsSharded();
    OptionalTensor upstream = factors.upstream;
    if (isConstant && factors.constant != 1 && !inOneLaunch)
        upstream = Output(head.hidden, {1}, at::kFloat).fill_(factors.constant);

    ForEachChunk(head, gradients, [&](const Chunk& chunk, const Logits& logits, const std::optional<Dlogits>& dlogits) {
        const Tensor stats = Output(head.hidden, {2, chunk.rows}, at::kFloat);
        const Targets own = chunk.Of(targets);
        if (dlogits && inOneLaunch) return losses.Measure(logits, own, chunk.first, stats, dlogits, factors.constant);
        losses.Measure(logits, own, chunk.first, stats);
        if (dlogits)
            DifferentiateLosses(logits, own, stats, chunk.Of(factors.ofTokens), upstream, factors.divisor, *dlogits);
    });
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> Forward(const Tensor& hidden, const Tensor& weight,
                                                           const Tensor& labels, int64_t ignoreIndex,
                                                           std::string_view reduction, c10::SymInt chunkSize,
                                                           bool forHidden, bool forWeight, double logitScale,
                                                           double softcap, GroupName group, int64_t rank, int64_t ranks,
                                                           bool defer) {
    CheckChunkSize(kOp, chunkSize);
    const Losses losses(kOp, hidden, labels, reduction);
    HeadGradients sums{Output(hidden, hidden.sym_sizes(), at::kFloat, forHidden),
                       Output(hidden, weight.sym_sizes(), at::kFloat, forWeight && !defer), OutputLike(hidden, false)};
    if (forWeight && defer)
        sums.kept = NewSlabs(hidden, labels.sym_numel(), weight.sym_size(0).guard_int(__FILE__, __LINE__));
    if (!hidden.is_meta()) {
        const Targets targets{Flat(labels), 1, ignoreIndex, {kOp, weight.size(0), rank, ranks, group}};
        const Head head(kOp, hidden, weight, {kOp, std::nullopt, logitScale, softcap}, chunkSize.expect_int());
        const double headroom = Headroom(hidden, logitScale);
        CrossEntropyOfHead(head, targets, losses, sums, {headroom});
        targets.vocabulary.SumInPlace(sums.hidden);
        for (const Tensor& sum : {sums.hidden, sums.weight}) {
            if (headroom != 1 && sum.numel() > 0) sum.mul_(1 / headroom);
        }
        losses.Reduce(std::nullopt);
    }
    return {losses.total, losses.each, losses.divisor, sums.hidden, sums.kept.value_or(sums.weight)};
}

// From the `dlogits` that a forward has kept.
Tensor WeightGradient(const Tensor& hidden, const Tensor& dlogits, const Tensor& upstream, const Tensor& divisor,
                      c10::SymInt givenClasses, double logitScale, at::ScalarType type) {
    constexpr const char* op = "linear_cross_entropy_weight_backward";
    TORCH_CHECK_VALUE(type == hidden.scalar_type() || type == at::kFloat, op,
                      ": dtype must be float32 or that of hidden, got ", type);
    const Tensor dweight = Output(hidden, {givenClasses, hidden.sym_size(-1)}, type);
    if (hidden.is_meta()) return dweight;
    const int64_t classes = givenClasses.expect_int();
    const Slabs slabs = SlabsOf(classes);
    const std::vector<int64_t> shape{slabs.count, CountRows(hidden), slabs.pitch};
    TORCH_CHECK_VALUE(dlogits.sizes() == at::IntArrayRef(shape), op, ": dlogits must have shape ",
                      at::IntArrayRef(shape), ", got ", dlogits.sizes());
    // With the factor in hidden, the cube writes the result itself. In float16 that could overflow or underflow, so
    // there the vector cores scale the sums.
    const bool scalesSums = hidden.scalar_type() == at::kHalf;
    const Tensor rows = Rows(scalesSums ? hidden : Scale(hidden, upstream, divisor, hidden.scalar_type()));
    for (const SlabBatch& batch : BatchesOf(Dense(dlogits), classes)) {
        gemm::Gemm product = batch.WeightProduct(rows, dweight);
        if (scalesSums) {
            product.multiplier = Flat(upstream);
            product.divisor = Flat(divisor.clone().mul_(Headroom(hidden, logitScale)));
        }
        gemm::Run(kOp, {product});
    }
    return dweight;
}

std::tuple<Tensor, Tensor> Recompute(const Tensor& hidden, const Tensor& weight, const Tensor& labels,
                                     const OptionalTensor& dlosses, const OptionalTensor& upstream,
                                     const OptionalTensor& divisor, int64_t ignoreIndex, c10::SymInt chunkSize,
                                     bool forHidden, bool forWeight, double logitScale, double softcap, GroupName group,
                                     int64_t rank, int64_t ranks) {
    const auto fill = [&](const Vocabulary& vocabulary, const HeadGradients& gradients) {
        const Head head(kOp, hidden, weight, {kOp, std::nullopt, logitScale, softcap}, chunkSize.expect_int());
        CrossEntropyOfHead(head, {Flat(labels), 1, ignoreIndex, vocabulary}, Losses(kOp, hidden, labels, "none"),
                           gradients, {0, Flat(dlosses), Flat(upstream), Flat(divisor)});
    };
    const auto gradients =
        GradientsOf(kOp, {hidden, weight, {}, forHidden, forWeight, false}, chunkSize, {group, rank, ranks}, fill);
    return {std::get<0>(gradients), std::get<1>(gradients)};
}

void Record(Recording& call) {
    call.Track(call[Reduces(call) ? "total" : "losses"].toTensor());
    if (Reduces(call)) call.Keep({"divisor"});
    const bool hasSums = Reduces(call) && (call["for_hidden"].toBool() || !call.RequiresGrad("hidden")) &&
                         (call["for_weight"].toBool() || !call.RequiresGrad("weight"));
    if (!hasSums) return call.Keep({"hidden", "weight", "labels"});
    call.Keep({"dhidden_of_sum", "dweight_of_sum"});
    // The backward needs only their types, and for a deferred product hidden and the count of classes.
    for (const char* name : {"hidden", "weight"}) call.Keep(name, at::empty({0}, call[name].toTensor().options()));
    if (call["defer"].toBool()) {
        const Tensor& weight = call["weight"].toTensor();
        call.Keep({"hidden"});
        call.Keep("weight", at::empty_symint({weight.sym_size(0), 0}, weight.options()));
    }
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
        const Tensor like = call[name].toTensor();
        const bool isDeferred = call["defer"].toBool() && name == std::string_view("weight");
        call.Give({name}, call.Run(isDeferred ? "linear_cross_entropy_weight_backward" : "loss_scale",
                                   {{isDeferred ? "dlogits" : "x", call[sum]},
                                    {"upstream", upstream},
                                    {"classes", like.sym_size(0)},
                                    {"dtype", like.scalar_type()}}));
    }
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(
        library, kOp,
        "linear_cross_entropy_forward(Tensor hidden, Tensor weight, Tensor labels, int ignore_index, "
        "str reduction, SymInt chunk_size, bool for_hidden, bool for_weight, "
        "float logit_scale=1.0, float softcap=0.0, str? group=None, int rank=0, int ranks=1, bool defer=False) "
        "-> (Tensor total, Tensor losses, Tensor divisor, Tensor dhidden_of_sum, Tensor dweight_of_sum)")
        .Limits({{"V", 0, kMaxMatrixCols}, {"H", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Recompute>(
        library,
        "linear_cross_entropy_backward(Tensor hidden, Tensor weight, Tensor labels, Tensor? dlosses, "
        "Tensor? upstream, Tensor? divisor, int ignore_index, SymInt chunk_size, bool for_hidden, bool for_weight, "
        "float logit_scale=1.0, float softcap=0.0, str? group=None, int rank=0, int ranks=1) -> (Tensor, Tensor)");
    DefineBackward<WeightGradient>(
        library,
        "linear_cross_entropy_weight_backward(Tensor hidden, Tensor dlogits, Tensor upstream, "
        "Tensor divisor, SymInt classes, float logit_scale, ScalarType dtype) -> Tensor");
}

}  // namespace mindspeed_ops::loss::lm_head
