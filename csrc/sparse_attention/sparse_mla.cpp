// The two operators that gather each query's listed rows: sparse MLA, and the loss of its indexer.
#include "op_kernel/sparse_attention/dsa/plan.h"
#include "partials.h"
#include "workspace.h"

namespace mindspeed_ops::dsa::gathering {

constexpr const char* kAttention = "sparse_mla";
constexpr const char* kLoss = "indexer_kl_loss";
// A backward takes as many queries at a time as have room for their slots' gradients in this.
constexpr int64_t kSlotGradientBytes = int64_t{448} << 20;

using Outputs = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

int64_t PitchOf(int64_t cols) {
    return CeilDiv(cols, kPitchMultiple) * kPitchMultiple;
}

void CheckLimits(const char* op, const Tensor& q, const Tensor& kv, const Tensor& indices, int64_t mostDim) {
    TORCH_CHECK_VALUE(
        q.sym_size(1) >= 1 && q.sym_size(1) <= kMaxHeads && q.sym_size(2) >= 1 && q.sym_size(2) <= mostDim, op,
        ": the kernels take 1 to ", kMaxHeads, " heads of 1 to ", mostDim, ", got ", q.sym_sizes());
    TORCH_CHECK_VALUE(indices.sym_size(1) <= kMaxListLength && kv.sym_size(0) <= kMaxKeys, op,
                      ": the kernels take lists of up to ", kMaxListLength, " among up to ", kMaxKeys, " keys, got ",
                      indices.sym_size(1), " among ", kv.sym_size(0));
}

class GatherCall : public DirectCall {
public:
    // Fills in the plan's inputs, and measures the lists.
    GatherCall(const char* op, GatherPlan& plan, const Tensor& q, const Tensor& kv, const Tensor& indices)
        : DirectCall(op, q), plan_(plan), q_(q), blocks_(Blocks(q.size(0))) {
        plan.q = Reads("q", Dense(q));
        plan.kv = Reads("the keys", Dense(kv));
        plan.type = TypeOf("q", q);
        plan.heads = q.size(1);
        plan.dim = q.size(2);
        const int64_t length = std::max<int64_t>(indices.size(1), 1);
        steps_ = CeilDiv(length, kMaxStepRows);
        plan.stepRows = CeilDiv(length, steps_ * kRepeatFloats) * kRepeatFloats;
        plan.lists = {Reads("indices", Dense(indices)),
                      indices.element_size(),
                      Writes("the lists' extents", Output(q, {q.size(0), 2}, at::kInt)),
                      Writes("the padding's zeros", Output(q, {kGatherBytes}, at::kByte)),
                      static_cast<int32_t>(kv.size(0)),
                      static_cast<uint32_t>(indices.size(1)),
                      0,
                      q.size(0)};
        ListPlan measure{};
        measure.lists = plan.lists;
        Launch(MINDSPEED_CATLASS(key_lists), measure, blocks_);
        KeepWritten(0);
    }

    int64_t blocks() const { return blocks_; }

    // With `keepsScores`, a query's scores last until it ends. `plan` holds the plan that this call has filled.
    template <typename Plan>
    void Forward(void (*launcher)(const Plan*, uint32_t, void*), const Plan& plan, bool keepsScores) {
        const uint64_t workspace = Allocate(1, keepsScores ? steps_ + 2 : 2, steps_ + 1, plan_.valueDim);
        Launch(launcher, plan, blocks_);
        KeepWritten(workspace);
    }

    template <typename Plan>
    void Backward(void (*launcher)(const Plan*, uint32_t, void*), const Plan& plan, const Tensor& dq, const Tensor& dkv,
                  bool keysNeedGradient) {
        const int64_t queries = q_.size(0), queryBytes = 2 * plan_.lists.length * PitchOf(plan_.dim);
        const int64_t fitting = kSlotGradientBytes / std::max<int64_t>(queryBytes, 1);
        const int64_t chunk = keysNeedGradient ? std::min(queries, fitting / blocks_ * blocks_) : queries;
        plan_.backward = true;
        plan_.dq = Writes("dq", dq);
        const uint64_t workspace = Allocate(plan_.dout != 0 ? 2 : 1, 2, 2, plan_.dim);
        if (!keysNeedGradient) return Launch(launcher, plan, blocks_);
        plan_.slotGradients = Writes("the slots' gradients", Output(q_, {chunk * queryBytes}, at::kByte));
        ListPlan scatter{};
        scatter.stage = ListStage::kScatter;
        scatter.slotGradients = plan_.slotGradients;
        scatter.sums = Writes("the keys' sums", Output(q_, dkv.sym_sizes(), at::kFloat));
        scatter.gradient = Writes("the keys' gradient", dkv);
        scatter.dim = plan_.dim;
        scatter.type = plan_.type;
        for (int64_t first = 0; !scatter.rounds; first += chunk) {
            plan_.lists.firstQuery = first;
            plan_.lists.endQuery = std::min(first + chunk, queries);
            Launch(launcher, plan, blocks_);
            KeepWritten(workspace);
            scatter.lists = plan_.lists;
            scatter.clears = first == 0;
            scatter.rounds = plan_.lists.endQuery == queries;
            Launch(MINDSPEED_CATLASS(key_lists), scatter, Blocks(dkv.size(0)));
        }
    }

private:
    uint64_t Allocate(int64_t parts, int64_t scoreSlots, int64_t sumSlots, int64_t sumCols) {
        const int64_t scores = parts * plan_.heads * plan_.stepRows;
        return Workspace(blocks_)
            .Add(plan_.rows, kRowSlots, 2 * plan_.stepRows * PitchOf(plan_.dim))
            .Add(plan_.scores, scoreSlots, scores * sizeof(float))
            .Add(plan_.weights, 2, 2 * scores)
            .Add(plan_.sums, sumSlots, plan_.heads * PitchOf(sumCols) * sizeof(float))
            .Allocate(*this, q_);
    }

    GatherPlan& plan_;
    Tensor q_;
    int64_t blocks_;
    int64_t steps_;
};

void CheckAttention(const Tensor& q, const Tensor& kv, const Tensor& indices, const c10::SymInt& valueDim) {
    CheckLimits(kAttention, q, kv, indices, kMaxLatentDim);
    TORCH_CHECK_VALUE(valueDim >= 1 && valueDim <= q.sym_size(2), kAttention, ": v_dim must be from 1 to the ",
                      q.sym_size(2), " channels, got ", valueDim);
}

void SetScoring(MlaPlan& plan, GatherCall& call, const OptionalTensor& sinks, double scale, const Tensor& out) {
    plan.gather.valueDim = out.size(2);
    plan.sinks = call.Reads("sinks", Dense(sinks));
    plan.sinkType = call.TypeOf("sinks", sinks);
    plan.scale = scale;
}

Outputs Attend(const Tensor& q, const Tensor& kv, const Tensor& indices, const OptionalTensor& sinks, double scale,
               c10::SymInt valueDim, bool returnProbs, bool keepsResidual) {
    CheckAttention(q, kv, indices, valueDim);
    const Tensor out = Output(q, {q.sym_size(0), q.sym_size(1), valueDim}, q.scalar_type());
    const Tensor lse = Output(q, RowShape(q), at::kFloat), residual = OutputLike(out, keepsResidual);
    const Tensor probs = Output(q, indices.sym_sizes(), at::kFloat, returnProbs);
    if (q.is_meta() || q.size(0) == 0) return {out, lse, probs, residual};
    MlaPlan plan{};
    GatherCall call(kAttention, plan.gather, q, kv, indices);
    SetScoring(plan, call, sinks, scale, out);
    plan.out = call.Writes("out", out);
    plan.lse = call.Writes("lse", lse);
    if (keepsResidual) plan.residual = call.Writes("the residual", residual);
    if (returnProbs) plan.probs = call.Writes("probs", probs);
    call.Forward(MINDSPEED_CATLASS(sparse_mla), plan, returnProbs);
    return {out, lse, probs, residual};
}

Gradients AttentionGradients(const Tensor& dout, const Tensor& q, const Tensor& kv, const Tensor& indices,
                             const OptionalTensor& sinks, const Tensor& out, const OptionalTensor& residual,
                             const Tensor& lse, double scale, bool keysNeedGradient) {
    CheckAttention(q, kv, indices, out.sym_size(2));
    const Tensor dq = OutputLike(q), dkv = OutputLike(kv, keysNeedGradient), dsinks = GradientOf(sinks, q);
    if (q.is_meta()) return {dq, dkv, dsinks};
    const Tensor sinkTerms = PartialsOf(sinks, q, q.size(0));
    MlaPlan plan{};
    GatherCall call(kAttention, plan.gather, q, kv, indices);
    SetScoring(plan, call, sinks, scale, out);
    plan.gather.dout = call.Reads("dout", Dense(dout));
    plan.out = call.Reads("out", Dense(out));
    plan.residual = call.Reads("the residual", Dense(residual));
    plan.lse = call.Reads("lse", Dense(lse));
    plan.sinkTerms = call.Writes("the sinks' terms", sinkTerms);
    call.Backward(MINDSPEED_CATLASS(sparse_mla), plan, dq, dkv, keysNeedGradient);
    SumPartials(sinkTerms, dsinks);
    return {dq, dkv, dsinks};
}

void RecordAttention(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"q", "kv", "indices", "sinks", "out"});
    call.KeepCopies({"lse"});
    if (call["keeps_residual"].toBool()) call.Keep({"residual"});
}

void DifferentiateAttention(Backward& call) {
    call.Give({"q", "kv", "sinks"},
              call.Run("sparse_mla_backward", {{"dout", call.Upstream(0)}, {"keys_need_gradient", call.Needs("kv")}}));
}

void SetHeadWeights(IndexerLossPlan& plan, GatherCall& call, const Tensor& weights) {
    plan.headWeights = call.Reads("weights", Dense(weights));
    plan.headWeightType = call.TypeOf("weights", weights);
    plan.overQueries = 1.0 / std::max<int64_t>(weights.size(0), 1);
}

std::tuple<Tensor, Tensor> Loss(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& indices,
                                const Tensor& target) {
    CheckLimits(kLoss, q, k, indices, kMaxIndexerDim);
    const Tensor loss = Output(q, {}, at::kFloat), dscores = Output(q, indices.sym_sizes(), at::kFloat);
    if (q.is_meta()) return {loss, dscores};
    IndexerLossPlan plan{};
    GatherCall call(kLoss, plan.gather, q, k, indices);
    SetHeadWeights(plan, call, weights);
    plan.listScores = call.Writes("the scores", dscores);
    call.Forward(MINDSPEED_CATLASS(indexer_loss), plan, false);
    const Tensor partials = Output(q, {call.blocks() * kVectorsPerCube}, at::kFloat);
    plan.compares = true;
    plan.target = call.Reads("target", Dense(target));
    plan.targetType = call.TypeOf("target", target);
    plan.partialLosses = call.Writes("the cores' losses", partials);
    call.Launch(MINDSPEED_CATLASS(indexer_loss), plan, call.blocks());
    SumPartials(partials, loss);
    return {loss, dscores};
}

Gradients LossGradients(const Tensor& dloss, const Tensor& q, const Tensor& k, const Tensor& weights,
                        const Tensor& indices, const Tensor& dscores, bool keysNeedGradient) {
    CheckLimits(kLoss, q, k, indices, kMaxIndexerDim);
    const Tensor dq = OutputLike(q), dk = OutputLike(k, keysNeedGradient), dweights = OutputLike(weights);
    if (q.is_meta()) return {dq, dk, dweights};
    IndexerLossPlan plan{};
    GatherCall call(kLoss, plan.gather, q, k, indices);
    SetHeadWeights(plan, call, weights);
    plan.dloss = call.Reads("dloss", Dense(dloss));
    plan.listScores = call.Reads("dscores", Dense(dscores));
    plan.headWeightGradients = call.Writes("dweights", dweights);
    call.Backward(MINDSPEED_CATLASS(indexer_loss), plan, dq, dk, keysNeedGradient);
    return {dq, dk, dweights};
}

void RecordLoss(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"q", "k", "weights", "indices", "dscores"});
}

void DifferentiateLoss(Backward& call) {
    call.Give({"q", "k", "weights"}, call.Run("indexer_kl_loss_backward",
                                              {{"dloss", call.Upstream(0)}, {"keys_need_gradient", call.Needs("k")}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const Limit heads{"H", 0, kMaxHeads}, length{"K", 0, kMaxListLength}, keys{"Tk", 0, kMaxKeys};
    Define<Attend>(library, kAttention,
                   "sparse_mla_forward(Tensor q, Tensor kv, Tensor indices, Tensor? sinks, float scale, SymInt v_dim, "
                   "bool return_probs, bool keeps_residual) -> (Tensor out, Tensor lse, Tensor probs, Tensor residual)")
        .Limits({heads, {"D", 0, kMaxLatentDim}, length, keys})
        .Differentiated({RecordAttention, DifferentiateAttention});
    DefineBackward<AttentionGradients>(
        library,
        "sparse_mla_backward(Tensor dout, Tensor q, Tensor kv, Tensor indices, Tensor? sinks, Tensor out, "
        "Tensor? residual, Tensor lse, float scale, bool keys_need_gradient) -> (Tensor, Tensor, Tensor)");
    Define<Loss>(library, kLoss,
                 "indexer_kl_loss_forward(Tensor q, Tensor k, Tensor weights, Tensor indices, Tensor target) "
                 "-> (Tensor loss, Tensor dscores)")
        .Limits({heads, {"D", 0, kMaxIndexerDim}, length, keys})
        .Differentiated({RecordLoss, DifferentiateLoss});
    DefineBackward<LossGradients>(
        library,
        "indexer_kl_loss_backward(Tensor dloss, Tensor q, Tensor k, Tensor weights, Tensor indices, Tensor dscores, "
        "bool keys_need_gradient) -> (Tensor, Tensor, Tensor)");
}

}  // namespace mindspeed_ops::dsa::gathering
