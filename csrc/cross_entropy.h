// The cross entropy's launches, which the binding for given logits and the one with the LM head both use.
#pragma once

#include "aclnn_mindspeed_cross_entropy.h"
#include "aclnn_mindspeed_cross_entropy_grad.h"
#include "aclnn_mindspeed_loss_sum.h"
#include "id_list.h"

namespace mindspeed_ops {

// The shape of the labels that go with a tensor of [..., D].
inline c10::SymIntArrayRef LeadingShape(const char* op, const char* name, const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.dim() > 0, op, ": ", name, " must have at least one dimension, got none");
    return tensor.sym_sizes().slice(0, tensor.dim() - 1);
}

// Only where that needs no wait for a device.
inline void CheckLabels(const char* op, const at::Tensor& labels, int64_t classes, int64_t ignoreIndex) {
    if (!labels.is_cpu()) return;
    for (const int64_t label : EntriesOf(op, "labels", labels)) {
        TORCH_CHECK_VALUE(label == ignoreIndex || (label >= 0 && label < classes), op, ": labels must be from 0 to ",
                          classes - 1, " or the ignore_index ", ignoreIndex, ", got ", label);
    }
}

inline at::Tensor Flat(const at::Tensor& tensor) {
    return Dense(tensor).view({-1});
}

inline OptionalTensor Flat(const OptionalTensor& tensor) {
    return tensor ? OptionalTensor(Flat(*tensor)) : std::nullopt;
}

// Each token's loss, and the scalar that they come to.
struct Losses {
    Losses(const char* op, const at::Tensor& like, const at::Tensor& labels, std::string_view reduction)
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
    void Measure(const at::Tensor& logits, const at::Tensor& labels, int64_t first, int64_t ignoreIndex,
                 const at::Tensor& stats) const {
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
    at::Tensor each;
    at::Tensor counted;
    at::Tensor total;
    at::Tensor divisor;
};

}  // namespace mindspeed_ops
