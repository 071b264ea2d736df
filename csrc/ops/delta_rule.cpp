#include "direct.h"
#include "no_gradient.h"
#include "op_kernel/catlass/delta_rule/plan.h"
#include "sequences.h"

namespace mindspeed_ops {
namespace {

constexpr const char* kRule = "chunk_gated_delta_rule";

struct Inputs {
    at::Tensor q;
    at::Tensor k;
    at::Tensor v;
    at::Tensor g;
    at::Tensor beta;
    OptionalTensor initialState;
    OptionalTensor cuSeqlens;
};

void ExpectHeads(const char* op, const at::Tensor& k, const c10::SymInt& valueHeads) {
    TORCH_CHECK_VALUE(k.sym_size(2) > 0 && valueHeads % k.sym_size(2) == 0, op, ": the ", valueHeads,
                      " value heads must be a multiple of the ", k.sym_size(2), " key heads");
}

void ExpectState(const char* name, const OptionalTensor& state, c10::SymIntArrayRef shape) {
    ExpectShape(kRule, name, state, shape);
    TORCH_CHECK_TYPE(!state || state->scalar_type() == at::kFloat, kRule, ": ", name, " must be float32");
}

// Returns the shape of the states.
std::vector<c10::SymInt> Check(const Inputs& in) {
    ExpectDims(kRule, "q", in.q, 4);
    ExpectDims(kRule, "v", in.v, 4);
    const c10::SymInt heads = in.v.sym_size(2);
    ExpectShape(kRule, "k", in.k, in.q.sym_sizes());
    ExpectShape(kRule, "v", in.v, {in.q.sym_size(0), in.q.sym_size(1), heads, in.v.sym_size(3)});
    ExpectShape(kRule, "g", in.g, in.v.sym_sizes().slice(0, 3));
    ExpectShape(kRule, "beta", in.beta, in.g.sym_sizes());
    ExpectHeads(kRule, in.k, heads);
    for (const at::Tensor& tensor : {in.q, in.k, in.v}) {
        ExpectCubeType(kRule, "each of q, k and v", tensor, in.q);
        TORCH_CHECK_VALUE(tensor.sym_size(3) >= 1 && tensor.sym_size(3) <= int64_t{kMaxDeltaDim}, kRule,
                          ": a head must have 1 to 256 channels, got ", tensor.sym_size(3));
    }
    std::vector<c10::SymInt> shape{CountSequences(kRule, in.q, in.cuSeqlens), heads, in.q.sym_size(3),
                                   in.v.sym_size(3)};
    ExpectState("initial_state", in.initialState, shape);
    return shape;
}

// The launches of one call. Checked mode takes what one has written as given in the next.
class Stages {
public:
    Stages(const char* op, const at::Tensor& k, const OptionalTensor& g, const OptionalTensor& beta,
           const OptionalTensor& cuSeqlens, int64_t heads, int64_t valueDim, int64_t chunk)
        : call(op, k), like_(k) {
        const int64_t tokens = k.size(0) * k.size(1);
        TORCH_CHECK_VALUE(tokens <= kMaxMatrixCols && heads * kMaxDeltaDim <= kMaxMatrixCols, op,
                          ": the kernels take fewer than 2**30 tokens and 2**22 heads, got ", tokens, " and ", heads);
        plan.values.k = call.Reads("k", Dense(k));
        plan.values.g = call.Reads("g", Dense(g));
        plan.values.beta = call.Reads("beta", Dense(beta));
        plan.cuSeqlens = call.Reads("cu_seqlens", Dense(cuSeqlens));
        plan.sequences = {cuSeqlens ? cuSeqlens->size(0) - 1 : k.size(0), tokens, k.size(1),
                          call.IndexBytes("cu_seqlens", cuSeqlens)};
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

    at::Tensor like_;
    int64_t blocks_ = 1;
};

std::tuple<at::Tensor, at::Tensor> Forward(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                           const at::Tensor& g, const at::Tensor& beta,
                                           const OptionalTensor& initialState, const OptionalTensor& cuSeqlens,
                                           double scale, bool keepFinalState) {
    const Inputs in{q, k, v, g, beta, initialState, cuSeqlens};
    const at::Tensor finalState = Output(q, Check(in), at::kFloat, keepFinalState);
    const at::Tensor o = Output(q, v.sym_sizes(), v.scalar_type());
    if (q.is_meta()) return {o, finalState};
    Stages stages(in, scale, keepFinalState ? OptionalTensor(finalState) : std::nullopt, false);
    stages.plan.values.o = stages.call.Writes("o", o);
    stages.Run(DeltaStage::kOutput);
    return {o, finalState};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor> Backward(
    const at::Tensor& dO, const OptionalTensor& dFinal, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
    const at::Tensor& g, const at::Tensor& beta, const OptionalTensor& initialState, const OptionalTensor& cuSeqlens,
    double scale) {
    const Inputs in{q, k, v, g, beta, initialState, cuSeqlens};
    const std::vector<c10::SymInt> stateShape = Check(in);
    ExpectShape(kRule, "the gradient of o", dO, v.sym_sizes());
    ExpectCubeType(kRule, "the gradient of o", dO, v);
    ExpectState("the gradient of the final state", dFinal, stateShape);
    const auto like = [](const at::Tensor& tensor) { return Output(tensor, tensor.sym_sizes(), tensor.scalar_type()); };
    const at::Tensor dq = like(q), dk = like(k), dv = like(v), dg = like(g), dbeta = like(beta);
    const at::Tensor dInitial = Output(q, stateShape, at::kFloat, initialState.has_value());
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

at::Tensor KeyProducts(const at::Tensor& k, const OptionalTensor& g, const OptionalTensor& beta,
                       const OptionalTensor& cuSeqlens, int64_t chunk, at::ScalarType type) {
    const char* op = "chunk_scaled_dot_kkt_fwd";
    ExpectDims(op, "k", k, 4);
    ExpectCubeType(op, "k", k, k);
    const at::Tensor& headed = beta ? *beta : g ? *g : k;
    TORCH_CHECK_VALUE(headed.dim() >= 3, op, ": g and beta must have 3 dimensions, got ", headed.sym_sizes());
    const c10::SymInt heads = headed.sym_size(2);
    ExpectShape(op, "g", g, {k.sym_size(0), k.sym_size(1), heads});
    ExpectShape(op, "beta", beta, {k.sym_size(0), k.sym_size(1), heads});
    ExpectHeads(op, k, heads);
    TORCH_CHECK_VALUE(chunk >= 1 && chunk <= kDeltaChunk, op, ": chunk_size must be 1 to 64, got ", chunk);
    TORCH_CHECK_VALUE(k.sym_size(3) >= 1 && k.sym_size(3) <= int64_t{kMaxDeltaDim}, op,
                      ": a head must have 1 to 256 channels");
    CountSequences(op, k, cuSeqlens);
    const at::Tensor products = Output(k, {k.sym_size(0), k.sym_size(1), heads, chunk}, type);
    if (k.is_meta()) return products;
    Stages stages(op, k, g, beta, cuSeqlens, headed.size(2), 0, chunk);
    stages.plan.oType = stages.call.TypeOf("the result", products);
    stages.plan.values.o = stages.call.Writes("the result", products);
    stages.Run(DeltaStage::kKeyProducts);
    return products;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def(
        "delta_rule_forward(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? "
        "cu_seqlens, float scale, bool output_final_state) -> (Tensor, Tensor)");
    library.def(
        "delta_rule_backward(Tensor d_o, Tensor? d_final_state, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, "
        "Tensor? initial_state, Tensor? cu_seqlens, float scale) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
    library.def(
        "key_products(Tensor k, Tensor? g, Tensor? beta, Tensor? cu_seqlens, int chunk_size, ScalarType dtype) -> "
        "Tensor");
    Implement<Forward>(library, "delta_rule_forward");
    Implement<Backward>(library, "delta_rule_backward");
    ImplementWithoutGradient<KeyProducts>(library, "key_products");
}

}  // namespace mindspeed_ops
