#include "aclnn_mindspeed_topk_softmax.h"
#include "aclnn_mindspeed_topk_softmax_grad.h"
#include "in_place.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

std::vector<c10::SymInt> ChosenShape(const char* op, const Tensor& logits, const c10::SymInt& k) {
    ExpectDims(op, "logits", logits, 2);
    TORCH_CHECK_VALUE(k >= 1 && k <= logits.sym_size(1), op, ": k must be from 1 to the ", logits.sym_size(1),
                      " experts, got ", k);
    return {logits.sym_size(0), k};
}

// The kernel writes int32.
template <typename Launcher>
void FillIndices(const char* name, const Tensor& indices, Launcher launch) {
    ChangeInPlace("topk_softmax", name, indices, [&](const Tensor& dense) {
        if (dense.scalar_type() != at::kLong) return launch(dense);
        const Tensor narrow = Output(dense, dense.sym_sizes(), at::kInt);
        launch(narrow);
        dense.copy_(narrow);
    });
}

void Fill(const Tensor& weights, const Tensor& ids, const OptionalTensor& positions, const Tensor& logits,
          bool renormalize) {
    constexpr const char* op = "topk_softmax";
    ExpectDims(op, "topk_weights", weights, 2);
    const auto shape = ChosenShape(op, logits, weights.sym_size(1));
    const std::pair<const char*, OptionalTensor> outputs[] = {
        {"topk_weights", weights}, {"topk_ids", ids}, {"token_expert_indices", positions}};
    for (const auto& [name, output] : outputs) ExpectShape(op, name, output, shape);
    if (logits.is_meta()) return;
    for (const auto* output = outputs; output < std::end(outputs) && output->second; ++output) {
        ExpectApart(op, output->first, *output->second, "gating_output", logits);
        for (const auto* other = outputs; other < output; ++other)
            ExpectApart(op, output->first, *output->second, other->first, *other->second);
    }

    ChangeInPlace(op, "topk_weights", weights, [&](const Tensor& denseWeights) {
        FillIndices("topk_ids", ids, [&](const Tensor& denseIds) {
            const auto launch = [&](const Tensor& densePositions) {
                MINDSPEED_LAUNCH(aclnnMindspeedTopkSoftmax, Dense(logits), weights.size(1), renormalize,
                                 positions.has_value(), denseWeights, denseIds, densePositions);
            };
            positions ? FillIndices("token_expert_indices", *positions, launch)
                      : launch(Output(logits, {}, at::kInt, false));
        });
    });
}

std::tuple<Tensor, Tensor> Forward(const Tensor& logits, c10::SymInt k, bool renormalize) {
    const auto shape = ChosenShape("moe_topk_softmax", logits, k);
    const Tensor weights = Output(logits, shape, at::kFloat), ids = Output(logits, shape, at::kInt);
    if (logits.is_meta()) return {weights, ids};
    MINDSPEED_LAUNCH(aclnnMindspeedTopkSoftmax, Dense(logits), weights.size(1), renormalize, false, weights, ids,
                     Output(logits, {}, at::kInt, false));
    return {weights, ids};
}

Tensor Backward(const Tensor& dweights, const Tensor& logits, const Tensor& weights, const Tensor& ids,
                bool renormalize) {
    constexpr const char* op = "moe_topk_softmax_backward";
    ExpectDims(op, "weights", weights, 2);
    const auto shape = ChosenShape(op, logits, weights.sym_size(1));
    ExpectShape(op, "weights", weights, shape);
    ExpectShape(op, "ids", ids, shape);
    ExpectShape(op, "dweights", dweights, shape);
    const Tensor dlogits = Output(logits, logits.sym_sizes(), logits.scalar_type());
    if (logits.is_meta()) return dlogits;
    MINDSPEED_LAUNCH(aclnnMindspeedTopkSoftmaxGrad, Dense(logits), Dense(weights), Dense(ids), Dense(dweights),
                     renormalize, dlogits);
    return dlogits;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def(
        "topk_softmax(Tensor(a!) topk_weights, Tensor(b!) topk_ids, Tensor(c!)? token_expert_indices, "
        "Tensor gating_output, bool renormalize=False) -> ()");
    library.def(
        "moe_topk_softmax_forward(Tensor logits, SymInt k, bool renormalize=False) -> (Tensor weights, Tensor ids)");
    library.def(
        "moe_topk_softmax_backward(Tensor dweights, Tensor logits, Tensor weights, Tensor ids, bool renormalize=False) "
        "-> Tensor");
    Implement<Fill>(library, "topk_softmax");
    Implement<Forward>(library, "moe_topk_softmax_forward");
    Implement<Backward>(library, "moe_topk_softmax_backward");
}

}  // namespace mindspeed_ops
