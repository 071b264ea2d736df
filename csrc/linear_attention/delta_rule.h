// The binding that the chunked delta rule and KDA share. They differ in their library, and in the shape of g.
#pragma once

#include <ATen/ops/constant_pad_nd.h>

#include "delta_rule_stages.h"

namespace mindspeed_ops::delta_rule {

// The cube writes whole fractals of columns. Channels of zeros fill a head up to them, and change no result.
inline OptionalTensor Padded(const OptionalTensor& x, int64_t axes = 1) {
    if (!x) return x;
    const auto gap = [&](int64_t axis) { return -x->size(axis) & (kPitchMultiple - 1); };
    const int64_t rows = axes == 2 ? gap(-2) : 0;
    return gap(-1) + rows == 0 ? Dense(*x) : Dense(at::constant_pad_nd(*x, {0, gap(-1), 0, rows}));
}

// q, k and v are often columns of one convolution's output, which the kernels read in place. Past this many elements
// from one token to the next, the cube would copy token by token.
inline Tensor PaddedTokens(const Tensor& x) {
    constexpr int64_t kMostStride = UINT16_MAX;
    const std::optional<RowSpan> span = SpanOfRows(x, 2);
    const bool aligned = span && (x.size(3) | span->stride | x.storage_offset()) % kPitchMultiple == 0;
    return aligned && span->stride <= kMostStride ? x : *Padded(x);
}

inline Inputs Padded(const Family& family, const Inputs& in) {
    return {PaddedTokens(*in.q), PaddedTokens(*in.k),
            PaddedTokens(*in.v), family.channelGates ? Padded(in.g) : Dense(in.g),
            Dense(in.beta),      Padded(in.initialState, 2),
            Dense(in.cuSeqlens), in.scale,
            in.normalise};
}

inline bool NeedsPadding(const Tensor& k, const Tensor& v) {
    return k.sym_size(3) % kPitchMultiple != 0 || v.sym_size(3) % kPitchMultiple != 0;
}

inline Tensor Unpadded(const Tensor& padded, const Tensor& like) {
    return padded.size(-1) == like.size(-1) ? padded : padded.narrow(-1, 0, like.size(-1)).contiguous();
}

inline Tensor UnpaddedState(const Tensor& padded, const Tensor& k, const Tensor& v) {
    if (padded.dim() != 4 || !NeedsPadding(k, v)) return padded;
    return padded.narrow(2, 0, k.size(3)).narrow(3, 0, v.size(3)).contiguous();
}

inline Tensor SequenceStates(const Inputs& in, bool wanted) {
    const Tensor &k = *in.k, &v = *in.v;
    return Output(k, {CountSequences(k, in.cuSeqlens), v.sym_size(2), k.sym_size(3), v.sym_size(3)}, at::kFloat,
                  wanted);
}

using ForwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;
using GradientResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// A result that is not asked for has the shape [0]. Heads that need padding are never kept.
template <const Family& family>
ForwardResults Forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
                       const OptionalTensor& initialState, const OptionalTensor& cuSeqlens, double scale,
                       bool keepFinalState, bool normalise, bool keep) {
    Inputs in{q, k, v, g, beta, initialState, cuSeqlens, scale, normalise};
    if (!q.is_meta()) in = Padded(family, in);
    keep = keep && !NeedsPadding(k, v);
    const Intermediates kept = AllocateIntermediates(family, in, keep);
    Tensor o = OutputLike(*in.v), finalState = SequenceStates(in, keepFinalState);
    if (!q.is_meta()) {
        RunPrepare(family, in, kept);
        Stage scan(family, in, DeltaStage::kScans, v.size(2));
        ScanForward(scan, kept);
        scan.plan.values.o = scan.call.Writes("o", o);
        if (keepFinalState) scan.plan.values.finalState = scan.call.Writes("the final state", finalState);
        scan.Run();
        o = Unpadded(o, v);
        finalState = UnpaddedState(finalState, k, v);
    }
    const auto result = [&](const OptionalTensor& tensor) { return keep ? *tensor : OutputLike(q, false); };
    return {o,
            finalState,
            result(kept.gates),
            result(kept.inverses),
            result(kept.scores),
            result(kept.writes),
            result(kept.residuals),
            result(kept.states)};
}

inline void CheckKept(const Family& family, const Inputs& in, const Intermediates& kept) {
    TORCH_CHECK_VALUE(kept.gates && kept.inverses && kept.scores && kept.writes && kept.residuals && kept.states &&
                          !NeedsPadding(*in.k, *in.v) &&
                          kept.states->sym_size(0) == CountStates(in, in.initialState.has_value()),
                      family.op, ": the backward takes all that its forward has kept, or none of it");
}

template <const Family& family>
GradientResults Gradients(const Tensor& dO, const OptionalTensor& dFinal, const Tensor& q, const Tensor& k,
                          const Tensor& v, const Tensor& g, const Tensor& beta, const OptionalTensor& initialState,
                          const OptionalTensor& cuSeqlens, double scale, bool normalise, const OptionalTensor& gates,
                          const OptionalTensor& inverses, const OptionalTensor& scores, const OptionalTensor& writes,
                          const OptionalTensor& residuals, const OptionalTensor& states) {
    Inputs in{q, k, v, g, beta, initialState, cuSeqlens, scale, normalise};
    if (q.is_meta()) {
        return {OutputLike(q), OutputLike(k),    OutputLike(v),
                OutputLike(g), OutputLike(beta), SequenceStates(in, initialState.has_value())};
    }
    Intermediates kept{Dense(gates), Dense(inverses), Dense(scores), Dense(writes), Dense(residuals), Dense(states)};
    const bool recomputes = !(gates || inverses || scores || writes || residuals || states);
    if (!recomputes) CheckKept(family, in, kept);
    in = Padded(family, in);
    if (recomputes) RunPrepare(family, in, kept = AllocateIntermediates(family, in, true));

    const OptionalTensor upstream = Padded(dO), dLast = Padded(dFinal, 2);
    const Tensor dv = OutputLike(*in.v), dStates = AllocateStates(in, dFinal.has_value());
    const Tensor dInitial = SequenceStates(in, initialState.has_value());
    const auto declare = [&](Stage& stage) {
        stage.plan.gradients.o = stage.call.Reads("the gradient of o", upstream);
        stage.plan.gradients.finalState = stage.call.Reads("the gradient of the final state", dLast);
        stage.plan.gradients.v = stage.call.Writes("dv", dv);
    };
    {
        Stage scan(family, in, DeltaStage::kScans, v.size(2));
        declare(scan);
        scan.plan.scansBackward = true;
        recomputes ? ScanForward(scan, kept) : scan.Reads(kept);
        scan.plan.kept.dStates = scan.call.Writes("the states' gradients", dStates);
        if (initialState)
            scan.plan.gradients.initialState = scan.call.Writes("the gradient of initial_state", dInitial);
        scan.Run();
    }
    // The last gradients can have their memory.
    kept.scores.reset();
    kept.writes.reset();
    const Tensor dq = OutputLike(*in.q), dk = OutputLike(*in.k), dg = OutputLike(*in.g), dbeta = OutputLike(beta);
    Stage last(family, in, DeltaStage::kGradients, v.size(2));
    declare(last);
    last.Reads(kept);
    last.call.Reads("the residuals' gradients", dv);
    last.plan.kept.dStates = last.call.Reads("the states' gradients", dStates);
    last.plan.gradients.q = last.call.Writes("dq", dq);
    last.plan.gradients.k = last.call.Writes("dk", dk);
    last.plan.gradients.g = last.call.Writes("dg", dg);
    last.plan.gradients.beta = last.call.Writes("dbeta", dbeta);
    last.Run();
    return {Unpadded(dq, q), Unpadded(dk, k), Unpadded(dv, v), Unpadded(dg, g), dbeta, UnpaddedState(dInitial, k, v)};
}

inline void Record(Recording& call) {
    call.Track(call.Result(0));
    if (call["output_final_state"].toBool()) call.Track(call.Result(1));
    call.Keep({"q", "k", "v", "g", "beta", "initial_state", "cu_seqlens"});
    if (call["states"].toTensor().dim() > 1)
        call.Keep({"gates", "inverses", "scores", "writes", "residuals", "states"});
}

inline void DifferentiateBy(const char* kernel, Backward& call) {
    const Tensor dO = call.UpstreamOrZeros(0, call["v"].toTensor());
    call.Give({"q", "k", "v", "g", "beta", "initial_state"},
              call.Run(kernel, {{"d_o", dO}, {"d_final_state", call.Upstream(1)}}));
}

}  // namespace mindspeed_ops::delta_rule

// These follow "(Tensor q" in the schema of Forward, and "(Tensor d_o" in that of Gradients.
#define MINDSPEED_CHUNKS_FORWARD                                                                            \
    ", Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, float scale, " \
    "bool output_final_state, bool normalise, bool keep) -> (Tensor o, Tensor final_state, Tensor gates, "  \
    "Tensor inverses, Tensor scores, Tensor writes, Tensor residuals, Tensor states)"
#define MINDSPEED_CHUNKS_BACKWARD                                                                           \
    ", Tensor? d_final_state, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, " \
    "Tensor? cu_seqlens, float scale, bool normalise, Tensor? gates=None, Tensor? inverses=None, "          \
    "Tensor? scores=None, Tensor? writes=None, Tensor? residuals=None, Tensor? states=None) "               \
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
