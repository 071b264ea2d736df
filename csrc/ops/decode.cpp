#include <cmath>

#include "aclnn_mindspeed_causal_conv1d_update.h"
#include "aclnn_mindspeed_gdn_packed_decode.h"
#include "aclnn_mindspeed_gdn_qk_map.h"
#include "aclnn_mindspeed_recurrent_gated_delta_rule.h"
#include "id_list.h"
#include "in_place.h"
#include "no_gradient.h"
#include "sequences.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

// What state_indices holds is checked only where that needs no wait for a device.
void CheckSlots(const char* op, const char* name, const Tensor& pool, const c10::SymInt& rows,
                const OptionalTensor& stateIndices) {
    ExpectShape(op, "state_indices", stateIndices, rows);
    TORCH_CHECK_VALUE(stateIndices || pool.sym_size(0) == rows, op, ": without state_indices, ", name,
                      " must have a slot for each of the ", rows, " rows, got ", pool.sym_sizes());
    if (!stateIndices || !stateIndices->is_cpu() || !pool.is_cpu()) return;
    std::vector<bool> taken(pool.size(0));
    for (const int64_t slot : EntriesOf(op, "state_indices", *stateIndices)) {
        if (slot == -1) continue;
        TORCH_CHECK_VALUE(slot >= 0 && slot < pool.size(0), op, ": state_indices must hold -1 or one of the ",
                          pool.size(0), " slots, got ", slot);
        TORCH_CHECK_VALUE(!taken[slot], op, ": state_indices must name each slot at most once, got ", slot, " twice");
        taken[slot] = true;
    }
}

void ExpectAllApart(const char* op, const char* name, const Tensor& pool,
                    std::initializer_list<std::pair<const char*, OptionalTensor>> others) {
    for (const auto& [otherName, other] : others) {
        if (other) ExpectApart(op, name, pool, otherName, *other);
    }
}

Tensor ConvUpdate(const Tensor& x, const Tensor& state, const Tensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& stateIndices, bool silu) {
    constexpr const char* op = "causal_conv1d_update";
    ExpectDims(op, "x", x, 2);
    ExpectDims(op, "conv_state", state, 3);
    ExpectShape(op, "conv_state", state, {state.sym_size(0), x.sym_size(1), state.sym_size(2)});
    ExpectShape(op, "weight", weight, {state.sym_size(2), x.sym_size(1)});
    ExpectShape(op, "bias", bias, x.sym_size(1));
    CheckSlots(op, "conv_state", state, x.sym_size(0), stateIndices);
    const Tensor y = Output(x, x.sym_sizes(), x.scalar_type());
    if (x.is_meta() || y.numel() == 0) return y;

    // Copies of strided inputs are made first, so those may share memory with the pool.
    const Tensor denseX = Dense(x);
    const Tensor denseWeight = Dense(weight);
    const OptionalTensor denseBias = Dense(bias);
    ExpectAllApart(op, "conv_state", state, {{"x", denseX}, {"weight", denseWeight}, {"bias", denseBias}});
    ChangeInPlace(op, "conv_state", state, [&](const Tensor& pool) {
        MINDSPEED_LAUNCH(aclnnMindspeedCausalConv1dUpdate, denseX, pool, denseWeight, denseBias, Dense(stateIndices),
                         silu, y);
    });
    return y;
}

std::tuple<Tensor, Tensor> Recurrent(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                     const Tensor& beta, const OptionalTensor& initialState,
                                     const OptionalTensor& cuSeqlens, std::optional<double> scale, bool normalise,
                                     bool keepFinalState) {
    constexpr const char* op = "fused_recurrent_gated_delta_rule";
    ExpectDims(op, "q", q, 4);
    ExpectDims(op, "v", v, 4);
    ExpectShape(op, "k", k, q.sym_sizes());
    ExpectShape(op, "v", v, {q.sym_size(0), q.sym_size(1), v.sym_size(2), v.sym_size(3)});
    ExpectShape(op, "g", g, v.sym_sizes().slice(0, 3));
    ExpectShape(op, "beta", beta, g.sym_sizes());
    const std::vector<c10::SymInt> state{CountSequences(op, q, cuSeqlens), v.sym_size(2), q.sym_size(3), v.sym_size(3)};
    ExpectShape(op, "initial_state", initialState, state);
    const Tensor o = Output(q, v.sym_sizes(), q.scalar_type());
    const Tensor finalState = Output(q, state, at::kFloat, keepFinalState);
    if (q.is_meta()) return {o, finalState};

    MINDSPEED_LAUNCH(aclnnMindspeedRecurrentGatedDeltaRule, Dense(q), Dense(k), Dense(v), Dense(g), Dense(beta),
                     Dense(initialState), Dense(cuSeqlens), scale.value_or(1 / std::sqrt(q.size(3))), normalise,
                     keepFinalState, o, finalState);
    return {o, finalState};
}

// Tiling refuses a row of packed_qkv that does not split into whole heads.
Tensor PackedDecode(const Tensor& state, const Tensor& qkv, const Tensor& b, const Tensor& a, const Tensor& aLog,
                    const Tensor& dtBias, const OptionalTensor& stateIndices) {
    constexpr const char* op = "gdn_packed_decode";
    ExpectDims(op, "state", state, 4);
    ExpectDims(op, "packed_qkv", qkv, 2);
    ExpectShape(op, "b", b, {qkv.sym_size(0), state.sym_size(1)});
    ExpectShape(op, "a", a, b.sym_sizes());
    ExpectShape(op, "A_log", aLog, state.sym_size(1));
    ExpectShape(op, "dt_bias", dtBias, state.sym_size(1));
    CheckSlots(op, "state", state, qkv.sym_size(0), stateIndices);
    const Tensor o = Output(qkv, {qkv.sym_size(0), state.sym_size(1), state.sym_size(3)}, qkv.scalar_type());
    if (qkv.is_meta() || o.numel() == 0) return o;

    const Tensor in[] = {Dense(qkv), Dense(b), Dense(a), Dense(aLog), Dense(dtBias)};
    ExpectAllApart(op, "state", state,
                   {{"packed_qkv", in[0]}, {"b", in[1]}, {"a", in[2]}, {"A_log", in[3]}, {"dt_bias", in[4]}});
    ChangeInPlace(op, "state", state, [&](const Tensor& pool) {
        MINDSPEED_LAUNCH(aclnnMindspeedGdnPackedDecode, pool, in[0], in[1], in[2], in[3], in[4], Dense(stateIndices),
                         o);
    });
    return o;
}

std::tuple<Tensor, Tensor> QkMap(const Tensor& q, const Tensor& k, c10::SymInt group) {
    constexpr const char* op = "gdn_qk_map";
    TORCH_CHECK_VALUE(q.dim() >= 2, op, ": q must have at least two dimensions, got ", q.sym_sizes());
    TORCH_CHECK_VALUE(group > 0, op, ": group must be above zero, got ", group);
    ExpectShape(op, "k", k, q.sym_sizes());
    std::vector<c10::SymInt> shape = q.sym_sizes().vec();
    shape[q.dim() - 2] *= group;
    const Tensor qMapped = Output(q, shape, q.scalar_type());
    const Tensor kMapped = Output(q, shape, q.scalar_type());
    if (q.is_meta() || q.numel() == 0) return {qMapped, kMapped};

    const int64_t cols = q.size(-1);
    const int64_t copies = group.expect_int();
    MINDSPEED_LAUNCH(aclnnMindspeedGdnQkMap, Dense(q).view({-1, cols}), Dense(k).view({-1, cols}), copies,
                     qMapped.view({-1, copies, cols}), kMapped.view({-1, copies, cols}));
    return {qMapped, kMapped};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def(
        "causal_conv1d_update(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias=None, "
        "Tensor? state_indices=None, bool silu=False) -> Tensor");
    library.def(
        "fused_recurrent_gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? "
        "initial_state=None, "
        "Tensor? cu_seqlens=None, float? scale=None, bool normalise=False, bool keep_final_state=False) "
        "-> (Tensor o, Tensor final_state)");
    library.def(
        "gdn_packed_decode(Tensor(a!) state, Tensor packed_qkv, Tensor b, Tensor a, Tensor A_log, Tensor dt_bias, "
        "Tensor? state_indices=None) -> Tensor");
    library.def("gdn_qk_map(Tensor q, Tensor k, SymInt group) -> (Tensor, Tensor)");
    ImplementWithoutGradient<ConvUpdate>(library, "causal_conv1d_update");
    ImplementWithoutGradient<Recurrent>(library, "fused_recurrent_gated_delta_rule");
    ImplementWithoutGradient<PackedDecode>(library, "gdn_packed_decode");
    ImplementWithoutGradient<QkMap>(library, "gdn_qk_map");
}

}  // namespace mindspeed_ops
