// The launches of the chunked delta rule and of KDA, and the memory between them.
#pragma once

#include "op_kernel/linear_attention/delta_rule/plan.h"
#include "span.h"
#include "workspace.h"

namespace mindspeed_ops::delta_rule {

struct Family {
    const char* op;
    // The library is looked up at the first launch, so a wheel without it still has fakes.
    void (*(*launcher)())(const DeltaPlan*, uint32_t, void*);
    // This tells whether g has a gate for each channel.
    bool channelGates;
};

// The heads are whole fractals. All are dense, but for gaps between the tokens of q, k and v. The key products have
// only k, and may have g and beta.
struct Inputs {
    OptionalTensor q, k, v, g, beta, initialState, cuSeqlens;
    double scale = 1;
    bool normalise = false;
};

// See DeltaIntermediates.
struct Intermediates {
    OptionalTensor gates, inverses, scores, writes, residuals, states;
};

inline c10::SymInt CountStates(const Inputs& in, bool oneForEachSequence) {
    const c10::SymInt between = in.k->sym_size(0) * in.k->sym_size(1) / kDeltaChunk + 1;
    return oneForEachSequence ? between + CountSequences(*in.k, in.cuSeqlens) : between;
}

inline Tensor AllocateStates(const Inputs& in, bool oneForEachSequence) {
    const Tensor &k = *in.k, &v = *in.v;
    return Output(k, {CountStates(in, oneForEachSequence), v.sym_size(2), k.sym_size(3), v.sym_size(3)},
                  k.scalar_type());
}

inline Intermediates AllocateIntermediates(const Family& family, const Inputs& in, bool forGradients) {
    const Tensor &k = *in.k, &v = *in.v;
    const auto perToken = [&](const c10::SymInt& width, at::ScalarType type) {
        return Output(k, {v.sym_size(2), k.sym_size(0), k.sym_size(1), width}, type);
    };
    const at::ScalarType type = k.scalar_type();
    Intermediates kept;
    kept.gates = perToken((family.channelGates ? k.sym_size(3) : c10::SymInt(1)) + kTokenScalars, at::kFloat);
    kept.scores = perToken(kDeltaChunk, type);
    kept.writes = perToken(k.sym_size(3), type);
    if (!forGradients) return kept;
    kept.inverses = perToken((2 + family.channelGates) * kDeltaChunk, type);
    kept.residuals = perToken(v.sym_size(3), type);
    kept.states = AllocateStates(in, in.initialState.has_value());
    return kept;
}

// One launch. Each has a workspace of its own, and holds no tensor that it does not use.
class Stage {
public:
    Stage(const Family& family, const Inputs& in, DeltaStage stage, int64_t heads, int64_t chunk = kDeltaChunk)
        : call(family.op, *in.k), family_(family), like_(*in.k) {
        const Tensor& k = like_;
        const int64_t tokens = k.size(0) * k.size(1), valueDim = in.v ? in.v->size(3) : 1;
        TORCH_CHECK_VALUE(tokens <= kMaxMatrixCols && heads * kMaxDeltaDim <= kMaxMatrixCols, family.op,
                          ": the kernels take fewer than 2**30 tokens and 2**22 heads, got ", tokens, " and ", heads);
        TORCH_CHECK_VALUE(k.size(3) >= 1 && k.size(3) <= kMaxDeltaDim && valueDim >= 1 && valueDim <= kMaxDeltaDim,
                          family.op, ": a head must have 1 to ", kMaxDeltaDim, " channels, got ", k.size(3), " and ",
                          valueDim);
        TORCH_CHECK_TYPE(!in.initialState || in.initialState->scalar_type() == at::kFloat, family.op,
                         ": initial_state must be float32");
        plan.values = {ReadsTokens("q", in.q, plan.strides.q),
                       ReadsTokens("k", k, plan.strides.k),
                       ReadsTokens("v", in.v, plan.strides.v),
                       0,
                       call.Reads("g", in.g),
                       call.Reads("beta", in.beta),
                       call.Reads("initial_state", in.initialState),
                       0};
        plan.cuSeqlens = call.Reads("cu_seqlens", in.cuSeqlens);
        plan.sequences = {in.cuSeqlens ? in.cuSeqlens->size(0) - 1 : k.size(0), tokens, k.size(1),
                          call.IndexBytes(in.cuSeqlens)};
        TORCH_CHECK_VALUE(plan.sequences.count > 0 || tokens == 0, family.op,
                          ": cu_seqlens must have two entries or more");
        plan.keyHeads = k.size(2);
        plan.valueHeads = heads;
        plan.keyDim = k.size(3);
        plan.valueDim = valueDim;
        plan.gateChannels = family.channelGates ? plan.keyDim : 1;
        plan.chunk = chunk;
        plan.scale = static_cast<float>(in.scale);
        plan.normalise = in.normalise;
        plan.type = call.TypeOf("k", k);
        plan.gType = call.TypeOf("g", in.g);
        plan.betaType = call.TypeOf("beta", in.beta);
        plan.stage = stage;
    }

    void Reads(const Intermediates& kept) { Declare(kept, &DirectCall::Reads); }
    void Writes(const Intermediates& kept) { Declare(kept, &DirectCall::Writes); }

    void Run() {
        if (plan.valueHeads == 0) return;
        const bool scans = plan.stage == DeltaStage::kScans;
        const int64_t chunks = plan.sequences.tokens / plan.chunk + plan.sequences.count;
        const int64_t blocks = call.Blocks(scans ? MostScans() : chunks * plan.keyHeads);
        Workspace workspace(blocks);
        scans ? AddScanRegions(workspace) : AddChunkRegions(workspace);
        workspace.Allocate(call, like_);
        call.Launch(family_.launcher(), plan, blocks);
    }

    DirectCall call;
    DeltaPlan plan{};

private:
    // In bytes, for each column of a chunk's rows.
    static constexpr int64_t kExact = kDeltaChunk * sizeof(float);
    static constexpr int64_t kRounded = kExact / 2;

    uint64_t ReadsTokens(const char* name, const OptionalTensor& x, int64_t& stride) {
        const std::optional<RowSpan> span = x ? SpanOfRows(*x, 2) : std::nullopt;
        stride = span ? span->stride : 0;
        return call.Reads(name, span ? span->elements : x);
    }

    void Declare(const Intermediates& kept, uint64_t (DirectCall::*use)(const char*, const OptionalTensor&)) {
        DeltaIntermediates& at = plan.kept;
        if (kept.gates) at.gates = (call.*use)("the gates", kept.gates);
        if (kept.inverses) at.inverses = (call.*use)("the inverses", kept.inverses);
        if (kept.scores) at.scores = (call.*use)("the scores", kept.scores);
        if (kept.writes) at.writes = (call.*use)("the writes", kept.writes);
        if (kept.residuals) at.residuals = (call.*use)("the residuals", kept.residuals);
        if (kept.states) at.states = (call.*use)("the states", kept.states);
    }

    // The kernel cuts the states into narrower scans if it finds few sequences.
    int64_t MostScans() const {
        return plan.sequences.count * plan.valueHeads * (plan.scansForward + plan.scansBackward) *
               CeilDiv(plan.valueDim, kLeastScanCols);
    }

    void AddScanRegions(Workspace& workspace) {
        plan.scanCols = kMaxScanCols;
        while (plan.scanCols * plan.keyDim > kScanStateFloats) plan.scanCols /= 2;
        const int64_t state = plan.keyDim * plan.scanCols, slots = kMaxScanWays + kScanSlotsAhead;
        workspace.Add(plan.scan.keys, slots, kRounded * plan.keyDim)
            .Add(plan.scan.queries, slots, kRounded * plan.keyDim)
            .Add(plan.scan.betas, slots, 2 * kRounded * kDeltaChunk)
            .Add(plan.scan.state, kMaxScanWays, state * 2)
            .Add(plan.scan.increment, kMaxScanWays, state * sizeof(float));
    }

    void AddChunkRegions(Workspace& workspace) {
        const bool kda = family_.channelGates, gradients = plan.stage == DeltaStage::kGradients;
        const int64_t slots = (kda || gradients ? kLongTurnWays : kShortTurnWays) * kVectorsPerCube;
        const auto add = [&](std::initializer_list<Region*> regions, int64_t bytes) {
            for (Region* region : regions) workspace.Add(*region, slots, bytes);
        };
        PrepareRegions& prepare = plan.prepare;
        GradientRegions& gradient = plan.gradient;
        if (kda || (gradients && plan.type == kFloat16))
            add({&plan.factors}, (kda ? kKdaLevels : 1) * 2 * kRounded * plan.keyDim);
        if (!kda || !gradients)
            add({&prepare.keyPairs, &prepare.queryPairs}, kExact * (kDeltaChunk + kda * kKdaLowLevels * kDiagonalCols));
        if (!gradients) {
            workspace.Add(prepare.minusIdentity, kVectorsPerCube, 2 * kInverseBlock * kInverseBlock);
            add({&prepare.lengths}, kExact * kDiagonalCols);
            add({&prepare.attention, &prepare.inverse}, 2 * kRounded * kDeltaChunk);
            return add({&prepare.decayed}, 2 * kRounded * (kda ? 2 * plan.keyDim : kDeltaChunk));
        }
        const int64_t group = plan.valueHeads / plan.keyHeads;
        const int64_t heads = kda ? 1 : std::min<int64_t>(kHeadsAtOnce, group), levels = kda ? kKdaLevels : 1;
        add({&gradient.written}, heads * kRounded * plan.valueDim);
        add({&gradient.outputPairs, &gradient.residualPairs}, heads * kExact * kDeltaChunk);
        add({&gradient.readByQueries, &gradient.readByKeys, &gradient.writtenByKeys}, heads * kExact * plan.keyDim);
        add({&gradient.stateOverlaps}, heads * plan.keyDim * kDiagonalCols * sizeof(float));
        add({&gradient.pairGradients}, levels * 2 * kRounded * kDeltaChunk);
        add({&gradient.dQWithin, &gradient.dKWithin}, levels * kExact * plan.keyDim);
        if (kda || group > heads) add({&gradient.dQSum, &gradient.dKSum}, kExact * plan.keyDim);
    }

    const Family& family_;
    Tensor like_;
};

inline void RunPrepare(const Family& family, const Inputs& in, const Intermediates& kept) {
    Stage prepare(family, in, DeltaStage::kPrepare, in.v->size(2));
    prepare.Writes({kept.gates, kept.inverses, kept.scores, kept.writes, {}, kept.states});
    prepare.Run();
}

// Makes a launch of scans run the forward one too.
inline void ScanForward(Stage& scans, const Intermediates& kept) {
    scans.plan.scansForward = true;
    scans.Reads({kept.gates, {}, kept.scores, kept.writes, {}, {}});
    scans.Writes({{}, {}, {}, {}, kept.residuals, kept.states});
}

}  // namespace mindspeed_ops::delta_rule
