#include "aclnn_mindspeed_biased_topk.h"
#include "aclnn_mindspeed_biased_topk_grad.h"
#include "aclnn_mindspeed_topk_softmax.h"
#include "aclnn_mindspeed_topk_softmax_grad.h"
#include "in_place.h"
#include "op_kernel/moe/router/tiling.h"
#include "operator.h"

namespace mindspeed_ops::topk {

// The kernel writes int32.
template <typename Launcher>
void FillIndices(const Tensor& indices, Launcher launch) {
    ChangeInPlace(indices, [&](const Tensor& dense) {
        if (dense.scalar_type() != at::kLong) return launch(dense);
        const Tensor narrow = Output(dense, dense.sym_sizes(), at::kInt);
        launch(narrow);
        dense.copy_(narrow);
    });
}

void Fill(const Tensor& weights, const Tensor& ids, const OptionalTensor& positions, const Tensor& logits,
          bool renormalize) {
    constexpr const char* op = "topk_softmax";
    if (logits.is_meta()) return;
    ExpectApart(op, "topk_weights", weights, {{"gating_output", logits}});
    ExpectApart(op, "topk_ids", ids, {{"gating_output", logits}, {"topk_weights", weights}});
    if (positions)
        ExpectApart(op, "token_expert_indices", *positions,
                    {{"gating_output", logits}, {"topk_weights", weights}, {"topk_ids", ids}});

    ChangeInPlace(weights, [&](const Tensor& denseWeights) {
        FillIndices(ids, [&](const Tensor& denseIds) {
            const auto launch = [&](const Tensor& densePositions) {
                MINDSPEED_LAUNCH(aclnnMindspeedTopkSoftmax, Dense(logits), weights.size(1), renormalize,
                                 positions.has_value(), denseWeights, denseIds, densePositions);
            };
            positions ? FillIndices(*positions, launch) : launch(Output(logits, {}, at::kInt, false));
        });
    });
}

std::tuple<Tensor, Tensor> Forward(const Tensor& logits, c10::SymInt k, bool renormalize) {
    TORCH_CHECK_VALUE(k >= 1, "moe_topk_softmax: k must be above zero, got ", k);
    const Tensor weights = Output(logits, {logits.sym_size(0), k}, at::kFloat);
    const Tensor ids = Output(logits, weights.sym_sizes(), at::kInt);
    if (logits.is_meta()) return {weights, ids};
    MINDSPEED_LAUNCH(aclnnMindspeedTopkSoftmax, Dense(logits), weights.size(1), renormalize, false, weights, ids,
                     Output(logits, {}, at::kInt, false));
    return {weights, ids};
}

Tensor Gradient(const Tensor& dweights, const Tensor& logits, const Tensor& weights, const Tensor& ids,
                bool renormalize) {
    const Tensor dlogits = OutputLike(logits);
    if (logits.is_meta()) return dlogits;
    MINDSPEED_LAUNCH(aclnnMindspeedTopkSoftmaxGrad, Dense(logits), Dense(weights), Dense(ids), Dense(dweights),
                     renormalize, dlogits);
    return dlogits;
}

constexpr const char* kBiased = "moe_biased_topk";

void CheckScore(int64_t score) {
    TORCH_CHECK_VALUE(score >= 0 && score < kRouterScores, kBiased, ": score must be 0, 1 or 2, got ", score);
}

std::tuple<Tensor, Tensor> BiasedForward(const Tensor& logits, const OptionalTensor& bias, c10::SymInt k, int64_t score,
                                         int64_t groups, int64_t keptGroups, bool renormalize, double scale) {
    CheckScore(score);
    const c10::SymInt experts = logits.sym_size(1);
    TORCH_CHECK_VALUE(keptGroups >= 1 && keptGroups <= groups && experts % groups == 0 && k >= 1 &&
                          k * groups <= experts * keptGroups && (keptGroups == groups || experts >= 2 * groups),
                      kBiased, ": cannot choose ", k, " of ", experts, " experts from ", keptGroups, " of ", groups,
                      " groups");
    const Tensor weights = Output(logits, {logits.sym_size(0), k}, at::kFloat);
    const Tensor ids = Output(logits, weights.sym_sizes(), at::kInt);
    if (logits.is_meta()) return {weights, ids};
    MINDSPEED_LAUNCH(aclnnMindspeedBiasedTopk, Dense(logits), Dense(bias), weights.size(1), renormalize, score, scale,
                     groups, keptGroups, weights, ids);
    return {weights, ids};
}

Tensor BiasedGradient(const Tensor& dweights, const Tensor& logits, const Tensor& weights, const Tensor& ids,
                      int64_t score, bool renormalize, double scale) {
    CheckScore(score);
    const Tensor dlogits = OutputLike(logits);
    if (logits.is_meta()) return dlogits;
    MINDSPEED_LAUNCH(aclnnMindspeedBiasedTopkGrad, Dense(logits), Dense(weights), Dense(ids), Dense(dweights),
                     renormalize, score, scale, dlogits);
    return dlogits;
}

void Record(Recording& call) {
    call.Track(call["weights"].toTensor());
    call.Keep({"logits"});
    call.KeepCopies({"weights", "ids"});
}

void Differentiate(Backward& call) {
    call.Give({"logits"}, call.Run("moe_topk_softmax_backward", {{"dweights", call.Upstream(0)}}));
}

// The bias only chooses, so it has no gradient.
void DifferentiateBiased(Backward& call) {
    call.Give({"logits"}, call.Run("moe_biased_topk_backward", {{"dweights", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const std::vector<Limit> limits{{"E", 1, kMaxExperts}, {"K", 1, kMaxTopK}};
    Define<Fill>(library, "topk_softmax",
                 "topk_softmax_kernel(Tensor(a!) topk_weights, Tensor(b!) topk_ids, Tensor(c!)? token_expert_indices, "
                 "Tensor gating_output, bool renormalize) -> ()")
        .Limits(limits);
    Define<Forward>(
        library, "moe_topk_softmax",
        "moe_topk_softmax_forward(Tensor logits, SymInt k, bool renormalize=False) -> (Tensor weights, Tensor ids)")
        .Limits(limits)
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradient>(library,
                             "moe_topk_softmax_backward(Tensor dweights, Tensor logits, Tensor weights, Tensor ids, "
                             "bool renormalize=False) -> Tensor");
    Define<BiasedForward>(library, kBiased,
                          "moe_biased_topk_forward(Tensor logits, Tensor? bias, SymInt k, int score, int n_group, "
                          "int topk_group, bool renormalize, float scale) -> (Tensor weights, Tensor ids)")
        .Limits({limits[0], limits[1], {"n_group", 0, kMaxExpertGroups}})
        .Differentiated({Record, DifferentiateBiased});
    DefineBackward<BiasedGradient>(library,
                                   "moe_biased_topk_backward(Tensor dweights, Tensor logits, Tensor weights, "
                                   "Tensor ids, int score, bool renormalize, float scale) -> Tensor");
}

}  // namespace mindspeed_ops::topk
