#include <ATen/ops/constant_pad_nd.h>

#include "direct.h"
#include "op_kernel/catlass/delta_rule/plan.h"

namespace mindspeed_ops::delta_rule {

constexpr const char* kRule = "chunk_gated_delta_rule";
constexpr const char* kKeyProducts = "chunk_scaled_dot_kkt_fwd";

struct Inputs {
    Tensor q;
    Tensor k;
    Tensor v;
    Tensor g;
    Tensor beta;
    OptionalTensor initialState;
    OptionalTensor cuSeqlens;
};

// The cube writes whole fractals of columns. Channels of zeros fill a head up to them, and change no result.
Tensor Padded(const Tensor& x, int64_t axes = 1) {
    const auto gap = [&](int64_t axis) { return -x.size(axis) & (kPitchMultiple - 1); };
    const int64_t rows = axes == 2 ? gap(-2) : 0;
    return gap(-1) + rows == 0 ? x : at::constant_pad_nd(x, {0, gap(-1), 0, rows});
}

OptionalTensor PaddedState(const OptionalTensor& state) {
    return state ? OptionalTensor(Padded(*state, 2)) : std::nullopt;
}

bool NeedsPadding(const Tensor& k, const Tensor& v) {
    return !k.is_meta() && (k.size(3) | v.size(3)) % kPitchMultiple != 0;
}

Tensor Cut(const Tensor& padded, const Tensor& like) {
    return padded.narrow(3, 0, like.size(3)).contiguous();
}

Tensor CutState(const Tensor& padded, const Tensor& k, const Tensor& v) {
    return padded.dim() == 4 ? Cut(padded.narrow(2, 0, k.size(3)), v) : padded;
}

Tensor State(const Inputs& in, bool wanted) {
    return Output(in.q, {CountSequences(in.q, in.cuSeqlens), in.v.sym_size(2), in.q.sym_size(3), in.v.sym_size(3)},
                  at::kFloat, wanted);
}

// The launches of one call. Checked mode takes what one has written as given in the next.
class Stages {
public:
    Stages(const char* op, const Tensor& k, const OptionalTensor& g, const OptionalTensor& beta,
           const OptionalTensor& cuSeqlens, int64_t heads, int64_t valueDim, int64_t chunk)
        : call(op, k), like_(k) {
        const int64_t tokens = k.size(0) * k.size(1);
        TORCH_CHECK_VALUE(tokens <= kMaxMatrixCols && heads * kMaxDeltaDim <= kMaxMatrixCols, op,
                          ": the kernels take fewer than 2**30 tokens and 2**22 heads, got ", tokens, " and ", heads);
        TORCH_CHECK_VALUE(k.size(3) >= 1 && k.size(3) <= kMaxDeltaDim && valueDim >= 1 && valueDim <= kMaxDeltaDim, op,
                          ": a head must have 1 to ", kMaxDeltaDim, " channels, got ", k.size(3), " and ", valueDim);
        plan.values.k = call.Reads("k", Dense(k));
        plan.values.g = call.Reads("g", Dense(g));
        plan.values.beta = call.Reads("beta", Dense(beta));
        plan.cuSeqlens = call.Reads("cu_seqlens", Dense(cuSeqlens));
        plan.sequences = {cuSeqlens ? cuSeqlens->size(0) - 1 : k.size(0), tokens, k.size(1),
                          call.IndexBytes(cuSeqlens)};
        TORCH_CHECK_VALUE(plan.sequences.count > 0 || tokens == 0, op, ": cu_seqlens must have two entries or more");
        plan.keyHeads = k.size(2);
        plan.valueHeads = heads;
        plan.keyDim = k.size(3);
        plan.valueDim = valueDim;
        plan.chunk = chunk;
        plan.panelFloats = kDeltaChunk * std::max<int64_t>({kDeltaChunk, plan.keyDim, valueDim});
        plan.slotFloats = std::max(kDeltaPanels * plan.panelFloats,
                                   kPanelsBesideSquares * plan.panelFloats + kDeltaSquares * kDeltaChunk * kDeltaChunk);
        plan.type = call.TypeOf("k", k);
        plan.gType = call.TypeOf("g", g);
        plan.betaType = call.TypeOf("beta", beta);
        blocks_ = call.Blocks((tokens / chunk + plan.sequences.count) * heads);
        plan.workspace = Between("the workspace", {blocks_ * kDeltaSlots, plan.slotFloats}, at::kFloat);
    }

    // The stages that the forward and the backward both start with.
    Stages(const Inputs& in, double scale, const OptionalTensor& finalState, bool keepInverse)
        : Stages(kRule, in.k, in.g, in.beta, in.cuSeqlens, in.v.size(2), in.v.size(3), kDeltaChunk) {
        plan.scale = static_cast<float>(scale);
        TORCH_CHECK_TYPE(!in.initialState || in.initialState->scalar_type() == at::kFloat, kRule,
                         ": initial_state must be float32");
        plan.values.q = call.Reads("q", Dense(in.q));
        plan.values.v = call.Reads("v", Dense(in.v));
        plan.values.initialState = call.Reads("initial_state", Dense(in.initialState));
        const int64_t states = plan.sequences.tokens / kDeltaChunk + 1 + (in.initialState ? plan.sequences.count : 0);
        plan.states =
            Between("the states", {states * plan.valueHeads, plan.keyDim, plan.valueDim}, like_.scalar_type());
        plan.gates = Between("the gates", {plan.valueHeads, kDeltaGateRows, plan.sequences.tokens}, at::kFloat);
        plan.inverse = keepInverse ? PerToken("the inverses", kDeltaChunk) : 0;
        plan.scores = PerToken("the scores", kDeltaChunk);
        plan.writes = PerToken("the writes", plan.keyDim);
        Run(DeltaStage::kPrepare);
        plan.residuals = PerToken("the residuals", plan.valueDim);
        plan.values.finalState = call.Writes("the final state", finalState);
        Run(DeltaStage::kScan);
    }

    uint64_t PerToken(const char* name, int64_t width) {
        return Between(name, {plan.valueHeads, plan.sequences.tokens, width}, like_.scalar_type());
    }

    void Run(DeltaStage stage) {
        plan.stage = stage;
        if (plan.valueHeads > 0) call.Launch(MINDSPEED_CATLASS(delta_rule), plan, blocks_);
        call.KeepWritten(plan.workspace);
    }

    DirectCall call;
    DeltaPlan plan{};

private:
    uint64_t Between(const char* name, at::IntArrayRef shape, at::ScalarType type) {
        return call.Writes(name, Output(like_, c10::fromIntArrayRefSlow(shape), type));
    }

    Tensor like_;
    int64_t blocks_ = 1;
};

std::tuple<Tensor, Tensor> Forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                   const Tensor& beta, const OptionalTensor& initialState,
                                   const OptionalTensor& cuSeqlens, double scale, bool keepFinalState) {
    if (NeedsPadding(k, v)) {
        const auto [o, state] = Forward(Padded(q), Padded(k), Padded(v), g, beta, PaddedState(initialState), cuSeqlens,
                                        scale, keepFinalState);
        return {Cut(o, v), CutState(state, k, v)};
    }
    const Inputs in{q, k, v, g, beta, initialState, cuSeqlens};
    const Tensor finalState = State(in, keepFinalState);
    const Tensor o = OutputLike(v);
    if (q.is_meta()) return {o, finalState};
    Stages stages(in, scale, keepFinalState ? OptionalTensor(finalState) : std::nullopt, false);
    stages.plan.values.o = stages.call.Writes("o", o);
    stages.Run(DeltaStage::kOutput);
    return {o, finalState};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> Gradients(const Tensor& dO, const OptionalTensor& dFinal,
                                                                     const Tensor& q, const Tensor& k, const Tensor& v,
                                                                     const Tensor& g, const Tensor& beta,
                                                                     const OptionalTensor& initialState,
                                                                     const OptionalTensor& cuSeqlens, double scale) {
    if (NeedsPadding(k, v)) {
        const auto [dq, dk, dv, dg, dbeta, dInitial] =
            Gradients(Padded(dO), PaddedState(dFinal), Padded(q), Padded(k), Padded(v), g, beta,
                      PaddedState(initialState), cuSeqlens, scale);
        return {Cut(dq, q), Cut(dk, k), Cut(dv, v), dg, dbeta, CutState(dInitial, k, v)};
    }
    const Inputs in{q, k, v, g, beta, initialState, cuSeqlens};
    const Tensor dq = OutputLike(q), dk = OutputLike(k), dv = OutputLike(v), dg = OutputLike(g),
                 dbeta = OutputLike(beta);
    const Tensor dInitial = State(in, initialState.has_value());
    if (!q.is_meta()) {
        Stages stages(in, scale, std::nullopt, true);
        DirectCall& call = stages.call;
        DeltaTensors& gradients = stages.plan.gradients;
        gradients.o = call.Reads("the gradient of o", Dense(dO));
        gradients.finalState = call.Reads("the gradient of the final state", Dense(dFinal));
        gradients.initialState = initialState ? call.Writes("the gradient of initial_state", dInitial) : 0;
        gradients.v = call.Writes("dv", dv);
        stages.plan.dResiduals = stages.PerToken("the residuals' gradients", v.size(3));
        stages.Run(DeltaStage::kReverseScan);
        gradients.q = call.Writes("dq", dq);
        gradients.k = call.Writes("dk", dk);
        gradients.g = call.Writes("dg", dg);
        gradients.beta = call.Writes("dbeta", dbeta);
        stages.Run(DeltaStage::kGradients);
    }
    return {dq, dk, dv, dg, dbeta, dInitial};
}

Tensor KeyProducts(const Tensor& k, const OptionalTensor& g, const OptionalTensor& beta,
                   const OptionalTensor& cuSeqlens, int64_t chunk, at::ScalarType type) {
    const Tensor& headed = beta ? *beta : g ? *g : k;
    TORCH_CHECK_VALUE(chunk >= 1 && chunk <= kDeltaChunk, kKeyProducts, ": chunk_size must be 1 to ", kDeltaChunk,
                      ", got ", chunk);
    const Tensor products = Output(k, {k.sym_size(0), k.sym_size(1), headed.sym_size(2), chunk}, type);
    if (k.is_meta()) return products;
    Stages stages(kKeyProducts, k, g, beta, cuSeqlens, headed.size(2), 1, chunk);
    stages.plan.oType = stages.call.TypeOf("the result", products);
    stages.plan.values.o = stages.call.Writes("the result", products);
    stages.Run(DeltaStage::kKeyProducts);
    return products;
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    if (call["output_final_state"].toBool()) call.Track(call.Result(1));
    call.Keep({"q", "k", "v", "g", "beta", "initial_state", "cu_seqlens"});
}

void Differentiate(Backward& call) {
    const Tensor dO = call.UpstreamOrZeros(0, call["v"].toTensor());
    call.Give({"q", "k", "v", "g", "beta", "initial_state"},
              call.Run("delta_rule_backward", {{"d_o", dO}, {"d_final_state", call.Upstream(1)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, kRule,
                    "delta_rule_forward(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, "
                    "Tensor? cu_seqlens, float scale, bool output_final_state) -> (Tensor, Tensor)")
        .Limits({{"K", 1, kMaxDeltaDim}, {"V", 1, kMaxDeltaDim}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(
        library,
        "delta_rule_backward(Tensor d_o, Tensor? d_final_state, Tensor q, Tensor k, Tensor v, Tensor g, "
        "Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, float scale) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
    Define<KeyProducts>(library, kKeyProducts,
                        "key_products(Tensor k, Tensor? g, Tensor? beta, Tensor? cu_seqlens, int chunk_size, "
                        "ScalarType dtype) -> Tensor")
        .Limits({{"K", 1, kMaxDeltaDim}, {"chunk_size", 1, kDeltaChunk}});
}

}  // namespace mindspeed_ops::delta_rule
