#include "decode.h"

#include <cmath>

#include "aclnn_mindspeed_causal_conv1d_update.h"
#include "aclnn_mindspeed_gdn_packed_decode.h"
#include "aclnn_mindspeed_gdn_qk_map.h"
#include "aclnn_mindspeed_recurrent_gated_delta_rule.h"
#include "aclnn_mindspeed_recurrent_kda.h"
#include "op_kernel/linear_attention/decode/tiling.h"
#include "operator.h"

namespace mindspeed_ops::decode {

constexpr const char* kConvUpdate = "causal_conv1d_update";
constexpr const char* kPackedDecode = "gdn_packed_decode";

Tensor ConvUpdate(const Tensor& x, const Tensor& state, const Tensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& stateIndices, bool silu) {
    const Tensor y = OutputLike(x);
    if (x.is_meta()) return y;
    CheckSlots(kConvUpdate, state, stateIndices);
    if (y.numel() == 0) return y;

    // Copies of strided inputs are made first, so those may share memory with the pool.
    const Tensor denseX = Dense(x);
    const Tensor denseWeight = Dense(weight);
    const OptionalTensor denseBias = Dense(bias);
    ExpectApart(kConvUpdate, "conv_state", state,
                {{"x", denseX}, {"weight", denseWeight}, {"bias", denseBias}, {"state_indices", stateIndices}});
    ChangeSlots(state, stateIndices,
                [&](const Tensor& pool, int64_t slots, int64_t stride, const OptionalTensor& indices) {
                    MINDSPEED_LAUNCH(aclnnMindspeedCausalConv1dUpdate, denseX, pool, denseWeight, denseBias, indices,
                                     slots, stride, state.size(2), silu, y);
                });
    return y;
}

std::tuple<Tensor, Tensor> RecurrentOutputs(const Tensor& q, const Tensor& v, const OptionalTensor& cuSeqlens,
                                            bool keepFinalState) {
    return {Output(q, v.sym_sizes(), q.scalar_type()),
            Output(q, {CountSequences(q, cuSeqlens), v.sym_size(2), q.sym_size(3), v.sym_size(3)}, at::kFloat,
                   keepFinalState)};
}

std::tuple<Tensor, Tensor> Recurrent(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                     const Tensor& beta, const OptionalTensor& initialState,
                                     const OptionalTensor& cuSeqlens, std::optional<double> scale, bool normalise,
                                     bool keepFinalState) {
    const auto [o, finalState] = RecurrentOutputs(q, v, cuSeqlens, keepFinalState);
    if (q.is_meta()) return {o, finalState};

    MINDSPEED_LAUNCH(aclnnMindspeedRecurrentGatedDeltaRule, Dense(q), Dense(k), Dense(v), Dense(g), Dense(beta),
                     Dense(initialState), Dense(cuSeqlens), scale.value_or(1 / std::sqrt(q.size(3))), normalise,
                     keepFinalState, o, finalState);
    return {o, finalState};
}

std::tuple<Tensor, Tensor> RecurrentKda(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                        const Tensor& beta, const OptionalTensor& aLog, const OptionalTensor& dtBias,
                                        const OptionalTensor& initialState, const OptionalTensor& cuSeqlens,
                                        std::optional<double> scale, bool normalise, bool keepFinalState, bool gate,
                                        std::optional<double> bound, std::optional<double> betaTop) {
    const auto [o, finalState] = RecurrentOutputs(q, v, cuSeqlens, keepFinalState);
    if (q.is_meta()) return {o, finalState};

    const int64_t form = !gate ? kNoGate : bound ? kBoundedGate : kSoftplusGate;
    MINDSPEED_LAUNCH(aclnnMindspeedRecurrentKda, Dense(q), Dense(k), Dense(v), Dense(g), Dense(beta),
                     Dense(initialState), Dense(cuSeqlens), Dense(aLog), Dense(dtBias),
                     scale.value_or(1 / std::sqrt(q.size(3))), normalise, keepFinalState, form, bound.value_or(0),
                     betaTop.value_or(0), o, finalState);
    return {o, finalState};
}

Tensor PackedDecode(const Tensor& state, const Tensor& qkv, const Tensor& b, const Tensor& a, const Tensor& aLog,
                    const Tensor& dtBias, const OptionalTensor& stateIndices) {
    const Tensor o = Output(qkv, {qkv.sym_size(0), state.sym_size(1), state.sym_size(3)}, qkv.scalar_type());
    if (qkv.is_meta()) return o;
    CheckSlots(kPackedDecode, state, stateIndices);
    if (o.numel() == 0) return o;

    const Tensor in[] = {Dense(qkv), Dense(b), Dense(a), Dense(aLog), Dense(dtBias)};
    ExpectApart(kPackedDecode, "state", state,
                {{"packed_qkv", in[0]},
                 {"b", in[1]},
                 {"a", in[2]},
                 {"A_log", in[3]},
                 {"dt_bias", in[4]},
                 {"state_indices", stateIndices}});
    ChangeSlots(state, stateIndices,
                [&](const Tensor& pool, int64_t slots, int64_t stride, const OptionalTensor& indices) {
                    MINDSPEED_LAUNCH(aclnnMindspeedGdnPackedDecode, pool, in[0], in[1], in[2], in[3], in[4], indices,
                                     slots, stride, state.size(2), state.size(3), o);
                });
    return o;
}

std::tuple<Tensor, Tensor> QkMap(const Tensor& q, const Tensor& k, c10::SymInt group) {
    TORCH_CHECK_VALUE(group > 0, "gdn_qk_map: group must be above zero, got ", group);
    std::vector<c10::SymInt> shape = q.sym_sizes().vec();
    shape[q.dim() - 2] *= group;
    const Tensor qMapped = Output(q, shape, q.scalar_type());
    const Tensor kMapped = Output(q, shape, q.scalar_type());
    if (q.is_meta() || q.numel() == 0) return {qMapped, kMapped};

    const int64_t copies = group.expect_int();
    MINDSPEED_LAUNCH(aclnnMindspeedGdnQkMap, Rows(q), Rows(k), copies, qMapped.view({-1, copies, q.size(-1)}),
                     kMapped.view({-1, copies, q.size(-1)}));
    return {qMapped, kMapped};
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<ConvUpdate>(library, kConvUpdate,
                       "causal_conv1d_update_kernel(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, "
                       "Tensor? state_indices, bool silu) -> Tensor")
        .Limits({{"W", 1, kMaxTaps}, {"D", 0, kMaxConvChannels}, {"L", 1, kMaxConvStateLength}});
    Define<Recurrent>(
        library, "fused_recurrent_gated_delta_rule",
        "fused_recurrent_gated_delta_rule_kernel(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, "
        "Tensor? initial_state, Tensor? cu_seqlens, float? scale, bool normalise, bool output_final_state) "
        "-> (Tensor o, Tensor final_state)")
        .Limits({{"K", 1, kMaxKeyDim}, {"Hk*K+G*Hk*V", 0, kMaxMatrixCols}});
    Define<RecurrentKda>(
        library, "fused_recurrent_kda",
        "fused_recurrent_kda_kernel(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, "
        "Tensor? dt_bias, Tensor? initial_state, Tensor? cu_seqlens, float? scale, bool normalise, "
        "bool output_final_state, bool gate, float? lower_bound, float? beta_top) "
        "-> (Tensor o, Tensor final_state)")
        .Limits({{"K", 1, kMaxKeyDim}, {"G*Hk*K+G*Hk*V", 0, kMaxMatrixCols}});
    Define<PackedDecode>(
        library, kPackedDecode,
        "gdn_packed_decode_kernel(Tensor(a!) state, Tensor packed_qkv, Tensor b, Tensor a, Tensor A_log, "
        "Tensor dt_bias, Tensor? state_indices) -> Tensor")
        .Limits({{"K", 1, kMaxKeyDim}, {"2*Hk*K+Hv*V", 0, kMaxMatrixCols}});
    Define<QkMap>(library, "gdn_qk_map",
                  "gdn_qk_map_kernel(Tensor q, Tensor k, SymInt group) -> (Tensor q_mapped, Tensor k_mapped)")
        .Limits({{"K", 0, kMaxMappedKeyDim}, {"Hv*K", 0, kMaxMatrixCols}});
}

}  // namespace mindspeed_ops::decode
