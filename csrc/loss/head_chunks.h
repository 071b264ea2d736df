// An LM head, a chunk of tokens at a time. For each chunk, logits = hidden weight^T. A row function reads those and may
// write their gradient, which two more products carry on to hidden and weight.
#pragma once

#include "gemm/gemm.h"
#include "module.h"

namespace mindspeed_ops::lm_head {

// One that is not wanted has no elements.
struct HeadGradients {
    Tensor hidden;
    Tensor weight;
    // If this is set, `weight` takes the logits' gradient of all the tokens, in place of its own.
    bool defersWeight = false;
};

// `ofRows(first, logits, dlogits)` gets the float32 logits of the tokens from `first` on, and fills dlogits if present.
template <typename RowFunction>
void ForEachChunk(const char* op, const Tensor& givenHidden, const Tensor& givenWeight, int64_t tokens,
                  int64_t chunkSize, const HeadGradients& gradients, const RowFunction& ofRows) {
    const at::ScalarType type = givenHidden.scalar_type();
    const Tensor hidden = Rows(givenHidden), weight = Dense(givenWeight).to(type);
    const int64_t classes = weight.size(0), width = weight.size(1), chunk = std::min(chunkSize, tokens);
    const bool forHidden = gradients.hidden.numel() > 0, forWeight = gradients.weight.numel() > 0;
    const Tensor allLogits = Output(hidden, {chunk, classes}, at::kFloat);
    const bool defers = gradients.defersWeight;
    const Tensor allDlogits =
        defers ? gradients.weight : Output(hidden, {chunk, classes}, type, forHidden || forWeight);
    const Tensor dhidden = gradients.hidden.view({forHidden ? tokens : 0, width});

    // Without tokens it still goes round once, to zero the weight's gradient.
    for (int64_t first = 0; first < std::max<int64_t>(tokens, 1); first += std::max<int64_t>(chunk, 1)) {
        if (first > 0) HandleSignals();
        const int64_t rows = std::min(chunk, tokens - first);
        const auto own = [&](const Tensor& tensor) { return tensor.narrow(0, first, rows); };
        const Tensor logits = allLogits.narrow(0, 0, rows);
        gemm::Run(op, {{own(hidden), weight.t(), logits}});
        if (!forHidden && !forWeight) {
            ofRows(first, logits, std::nullopt);
            continue;
        }
        const Tensor dlogits = allDlogits.narrow(0, defers ? first : 0, rows);
        ofRows(first, logits, dlogits);
        if (defers) continue;
        const OptionalTensor earlier = first > 0 ? OptionalTensor(gradients.weight) : std::nullopt;
        gemm::Run(op, {{dlogits, weight, forHidden ? own(dhidden) : dhidden},
                       {dlogits.t(), own(hidden), gradients.weight, earlier}});
    }
    if (defers) gemm::Run(op, {{allDlogits, weight, dhidden}});
}

}  // namespace mindspeed_ops::lm_head
