// The cross entropy's launches, which the binding for given logits and the one with the LM head both use.
#pragma once

#include "aclnn_mindspeed_cross_entropy.h"
#include "aclnn_mindspeed_cross_entropy_grad.h"
#include "aclnn_mindspeed_loss_merge.h"
#include "aclnn_mindspeed_loss_scale.h"
#include "aclnn_mindspeed_loss_sum.h"
#include "logits.h"

namespace mindspeed_ops::loss {

// `call` is a Recording or a Backward.
template <typename Call>
bool Reduces(const Call& call) {
    return call["reduction"].toStringRef() != "none";
}

// Each token's loss, and the scalar that they come to.
struct Losses {
    Losses(const char* op, const Tensor& like, const Tensor& labels, std::string_view reduction)
        : reduces(reduction != "none"),
          mean(reduction == "mean"),
          each(Output(like, labels.sym_sizes(), at::kFloat)),
          counted(Output(like, labels.sym_numel(), at::kFloat)),
          total(Output(like, {}, at::kFloat, reduces)),
          divisor(Output(like, {}, at::kFloat, reduces)) {
        TORCH_CHECK_VALUE(!reduces || mean || reduction == "sum", op, ": reduction must be mean, sum or none, got ",
                          reduction);
    }

    // The logits and the targets belong to the tokens from `first` on. The kernel can also write `dlogits` times
    // `scale`, for long rows of floats that hold the whole vocabulary.
    void Measure(const Logits& logits, const Targets& targets, int64_t first, const Tensor& stats,
                 const std::optional<Dlogits>& dlogits = {}, double scale = 0) const {
        const int64_t rows = logits.rows;
        const Vocabulary& vocabulary = targets.vocabulary;
        const Tensor ownLosses = Flat(each).narrow(0, first, rows), ownCounted = counted.narrow(0, first, rows);
        const Dlogits gradient = dlogits ? *dlogits : Dlogits{OutputLike(logits.span, false)};
        const auto launch = [&](const Tensor& lossesOut, const Tensor& statsOut) {
            WithRowsAttributes(logits, targets, [&](auto... attributes) {
                MINDSPEED_LAUNCH(aclnnMindspeedCrossEntropy, logits.span, targets.labels, attributes...,
                                 gradient.slabRows, scale, lossesOut, ownCounted, statsOut, gradient.span);
            });
        };
        if (!vocabulary.IsSharded() || rows == 0) return launch(ownLosses, stats);
        const Tensor share = Output(stats, {1, 3, rows}, at::kFloat);
        launch(share[0][2], share[0].narrow(0, 0, 2));
        MINDSPEED_LAUNCH(aclnnMindspeedLossMerge, vocabulary.Gather(share), ownCounted, ownLosses, stats);
    }

    void Reduce(const OptionalTensor& weights) const {
        if (reduces)
            MINDSPEED_LAUNCH(aclnnMindspeedLossSum, Flat(each), counted, Flat(weights), mean, Flat(total),
                             Flat(divisor));
    }

    bool reduces;
    bool mean;
    Tensor each;
    Tensor counted;
    Tensor total;
    Tensor divisor;
};

// The factors are float32, and are those of MindspeedCrossEntropyGrad.
inline void DifferentiateLosses(const Logits& logits, const Targets& targets, const Tensor& stats,
                                const OptionalTensor& weights, const OptionalTensor& upstream,
                                const OptionalTensor& divisor, const Dlogits& dlogits) {
    WithRowsAttributes(logits, targets, [&](auto... attributes) {
        MINDSPEED_LAUNCH(aclnnMindspeedCrossEntropyGrad, logits.span, targets.labels, stats, weights, upstream, divisor,
                         attributes..., dlogits.slabRows, dlogits.span);
    });
}

// x * upstream / divisor.
inline Tensor Scale(const Tensor& x, const Tensor& upstream, const Tensor& divisor, at::ScalarType type) {
    const Tensor y = Output(x, x.sym_sizes(), type);
    if (!x.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedLossScale, Flat(x), Flat(upstream), Flat(divisor), Flat(y));
    return y;
}

}  // namespace mindspeed_ops::loss
