// The cross entropy's launches, which the binding for given logits and the one with the LM head both use.
#pragma once

#include "aclnn_mindspeed_cross_entropy.h"
#include "aclnn_mindspeed_cross_entropy_grad.h"
#include "aclnn_mindspeed_loss_sum.h"
#include "operator.h"

namespace mindspeed_ops {

inline void CheckLabels(const char* op, const Tensor& labels, int64_t classes, int64_t ignoreIndex) {
    for (const int64_t label : EntriesOf(labels)) {
        TORCH_CHECK_VALUE(label == ignoreIndex || (label >= 0 && label < classes), op, ": labels must be from 0 to ",
                          classes - 1, " or the ignore_index ", ignoreIndex, ", got ", label);
    }
}

// Of a Recording or a Backward.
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

    // From dense logits of [rows, V], which belong to the tokens from `first` on. `labels` are those rows' own.
    void Measure(const Tensor& logits, const Tensor& labels, int64_t first, int64_t ignoreIndex,
                 const Tensor& stats) const {
        const int64_t rows = labels.numel();
        MINDSPEED_LAUNCH(aclnnMindspeedCrossEntropy, logits, labels, ignoreIndex, Flat(each).narrow(0, first, rows),
                         counted.narrow(0, first, rows), stats);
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
