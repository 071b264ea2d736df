#include "delta_rule.h"

namespace mindspeed_ops::delta_rule {

constexpr auto kLauncher = [] { return MINDSPEED_CATLASS(delta_rule); };
constexpr Family kRule{"chunk_gated_delta_rule", kLauncher, false};
constexpr Family kKeyProducts{"chunk_scaled_dot_kkt_fwd", kLauncher, false};

Tensor KeyProducts(const Tensor& k, const OptionalTensor& g, const OptionalTensor& beta,
                   const OptionalTensor& cuSeqlens, int64_t chunk, at::ScalarType type) {
    const Tensor& headed = beta ? *beta : g ? *g : k;
    TORCH_CHECK_VALUE(chunk >= 1 && chunk <= kDeltaChunk, kKeyProducts.op, ": chunk_size must be 1 to ", kDeltaChunk,
                      ", got ", chunk);
    const Tensor products = Output(k, {k.sym_size(0), k.sym_size(1), headed.sym_size(2), chunk}, type);
    if (k.is_meta()) return products;
    const Inputs in{{}, Dense(k), {}, Dense(g), Dense(beta), {}, Dense(cuSeqlens)};
    Stage stage(kKeyProducts, in, DeltaStage::kKeyProducts, headed.size(2), chunk);
    stage.plan.oType = stage.call.TypeOf("the result", products);
    stage.plan.values.o = stage.call.Writes("the result", products);
    stage.Run();
    return products;
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const std::vector<Limit> limits{{"K", 1, kMaxDeltaDim}, {"V", 1, kMaxDeltaDim}};
    Define<Forward<kRule>>(library, kRule.op, "delta_rule_chunks_forward(Tensor q" MINDSPEED_CHUNKS_FORWARD)
        .Limits(limits)
        .Differentiated({Record, [](Backward& call) { DifferentiateBy("delta_rule_chunks_backward", call); }});
    DefineBackward<Gradients<kRule>>(library, "delta_rule_chunks_backward(Tensor d_o" MINDSPEED_CHUNKS_BACKWARD);
    Define<KeyProducts>(library, kKeyProducts.op,
                        "key_products(Tensor k, Tensor? g, Tensor? beta, Tensor? cu_seqlens, int chunk_size, "
                        "ScalarType dtype) -> Tensor")
        .Limits({{"K", 1, kMaxDeltaDim}, {"chunk_size", 1, kDeltaChunk}});
}

}  // namespace mindspeed_ops::delta_rule
