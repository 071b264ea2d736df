#include "delta_rule.h"

namespace mindspeed_ops::kda {

constexpr delta_rule::Family kKda{"chunk_kda", [] { return MINDSPEED_CATLASS(kda); }, true};

void Differentiate(Backward& call) {
    delta_rule::DifferentiateBy("kda_chunks_backward", call);
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<delta_rule::Forward<kKda>>(library, kKda.op, "kda_chunks_forward(Tensor q" MINDSPEED_CHUNKS_FORWARD)
        .Limits({{"K", 1, kMaxDeltaDim}, {"V", 1, kMaxDeltaDim}})
        .Differentiated({delta_rule::Record, Differentiate});
    DefineBackward<delta_rule::Gradients<kKda>>(library, "kda_chunks_backward(Tensor d_o" MINDSPEED_CHUNKS_BACKWARD);
}

}  // namespace mindspeed_ops::kda
