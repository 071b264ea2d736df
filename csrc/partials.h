// A weight's gradient: a backward kernel writes one fp32 row for each slice of its tokens, and a second adds them up.
#pragma once

#include "aclnn_mindspeed_column_sum.h"
#include "operator.h"

namespace mindspeed_ops {

inline at::Tensor GradientOf(const OptionalTensor& weight, const at::Tensor& like) {
    return weight ? OutputLike(*weight) : Output(like, {}, at::kFloat, false);
}

inline at::Tensor PartialsOf(const OptionalTensor& weight, const at::Tensor& like, int64_t slices) {
    std::vector<c10::SymInt> shape{slices};
    if (weight) shape.insert(shape.end(), weight->sym_sizes().begin(), weight->sym_sizes().end());
    return Output(like, shape, at::kFloat, weight.has_value());
}

inline void SumPartials(const at::Tensor& partials, const at::Tensor& gradient) {
    if (gradient.numel() == 0) return;
    MINDSPEED_LAUNCH(aclnnMindspeedColumnSum, partials.view({-1, gradient.numel()}), gradient.view({-1}));
}

}  // namespace mindspeed_ops
