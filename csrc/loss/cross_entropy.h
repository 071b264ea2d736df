// The cross entropy's launches, which the binding for given logits and the one with the LM head both use.
#pragma once

#include "aclnn_mindspeed_cross_entropy.h"
#include "aclnn_mindspeed_cross_entropy_grad.h"
#include "aclnn_mindspeed_loss_merge.h"
#include "aclnn_mindspeed_loss_sum.h"
#include "vocabulary.h"

namespace mindspeed_ops {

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

    // The logits are dense, as [rows, V], and belong to the tokens from `first` on. `labels` are those rows' own.
    // The kernel can also write `dlogits` times `scale`, for long rows of floats that hold the whole vocabulary.
    void Measure(const Tensor& logits, const Tensor& labels, int64_t first, int64_t ignoreIndex,
                 const Vocabulary& vocabulary, const Tensor& stats, const OptionalTensor& dlogits = {},
                 double scale = 0) const {
        const int64_t rows = labels.numel();
        const Tensor ownLosses = Flat(each).narrow(0, first, rows), ownCounted = counted.narrow(0, first, rows);
        const auto launch = [&](const Tensor& lossesOut, const Tensor& statsOut) {
            MINDSPEED_LAUNCH(aclnnMindspeedCrossEntropy, logits, labels, ignoreIndex, vocabulary.first, vocabulary.all,
                             scale, lossesOut, ownCounted, statsOut, dlogits ? *dlogits : OutputLike(logits, false));
        };
        if (!vocabulary.IsSharded() || rows == 0) return launch(ownLosses, stats);
        const Tensor share = Output(logits, {1, 3, rows}, at::kFloat);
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

}  // namespace mindspeed_ops
