// InfLLM's stage 2.
#include "attention/attention.h"
#include "op_kernel/sparse_attention/infllm/plan.h"

namespace mindspeed_ops::attention {
namespace {

constexpr const char* kPacked = "infllmv2_attn_varlen_func";
constexpr const char* kCached = "infllmv2_attn_with_kvcache";

class SparseAttention : public Attention {
public:
    // `chosen` is [key head, token, K], or [sequence, key head, token, K].
    SparseAttention(const char* op, const Inputs& in, const Tensor& chosen) : Attention(op, in) {
        const int64_t width = chosen.size(-1), rows = plan.shape.keyHeads * plan.allQueries;
        TORCH_CHECK_VALUE(width <= kMaxChosenBlocks && chosen.numel() <= INT32_MAX, op,
                          ": the kernel takes a topk_idx of up to ", kMaxChosenBlocks,
                          " blocks a token and 2^31 in all, got ", chosen.sizes());
        lists_.given = call.ReadsIndices("topk_idx", chosen);
        lists_.headStride = chosen.size(-2) * width;
        lists_.sequenceStride = chosen.dim() == 4 ? chosen.size(1) * lists_.headStride : 0;
        lists_.width = width;
        lists_.pitch = (width / kBlockFloats + 1) * kBlockFloats;
        lists_.blocks = call.Writes("the sorted blocks", Scratch({rows, lists_.pitch}, at::kInt));
        MakeLists(SparseStage::kSortBlocks, rows);
    }

    // A task has the heads of one token, or an equal share of them.
    Tiling ByToken() const {
        const AttentionShape& shape = plan.shape;
        int64_t resident = std::min(shape.group, MostResident());
        while (shape.group % resident != 0) --resident;
        return {resident, std::min<int64_t>(MostKeys(), lists_.width * kSparseBlock),
                plan.allQueries * shape.keyHeads * shape.group / resident};
    }

    Launch SparseLaunch(SparseStage stage) { return LaunchOf(MINDSPEED_CATLASS(infllm_attention), lists_, stage); }

    void KeyGradients() {
        const AttentionShape& shape = plan.shape;
        const int64_t tasks = shape.keyHeads * (MostKeys() / kSparseBlock + shape.sequences + 1);
        const int64_t entries = shape.keyHeads * plan.allQueries * lists_.width;
        lists_.counts = call.Writes("the choosers' counts", Scratch({tasks, 2}, at::kInt));
        MakeLists(SparseStage::kCountChoosers, tasks);
        lists_.bounds = call.Writes("the choosers' bounds", Scratch({tasks, 2, 2}, at::kInt));
        lists_.choosers = call.Writes("the choosers", Scratch({entries}, at::kInt));
        MakeLists(SparseStage::kListChoosers, tasks);
        RunTileLoop(TileLoop::kKeyGradient, SparseLaunch(SparseStage::kKeyGradient),
                    {kSparseBlock, plan.allQueries * shape.group, tasks});
    }

private:
    void MakeLists(SparseStage stage, int64_t tasks) {
        SparsePlan byToken{plan, lists_, stage};
        byToken.attention.shape.group = 1;
        call.Launch(MINDSPEED_CATLASS(infllm_attention), byToken, call.Blocks(tasks));
        call.KeepWritten(0);
    }

    BlockLists lists_{};
};

Outputs Attend(const char* op, const Inputs& in, const Tensor& chosen) {
    Check(op, in);
    const Outputs outputs = OutputsOf(in);
    if (in.q.is_meta()) return outputs;
    SparseAttention attention(op, in, chosen);
    attention.Forward(outputs, attention.SparseLaunch(SparseStage::kForward), attention.Split(attention.ByToken()));
    return outputs;
}

// Sequences of fewer than `denseLength` keys attend to all of them, whatever their lists say.
Inputs Shorter(Inputs in, int64_t denseLength) {
    in.only = {in.keyOffsets, 0, denseLength - 1};
    return in;
}

Inputs NoShorter(Inputs in, int64_t denseLength) {
    if (denseLength > 0) in.only = {in.keyOffsets, denseLength};
    return in;
}

Outputs Packed(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& queryOffsets, const Tensor& keyOffsets,
               const Tensor& chosen, double scale, int64_t left, int64_t right, double softcap, int64_t denseLength) {
    const Inputs in{q, k, v, {}, {scale, left, right, softcap}, queryOffsets, keyOffsets};
    const Outputs outputs = Attend(kPacked, NoShorter(in, denseLength), chosen);
    if (q.is_meta() || denseLength <= 0) return outputs;
    Attention dense(kPacked, Shorter(in, denseLength));
    dense.Forward(outputs, dense.LaunchOf(ForwardStage::kAttend), dense.DenseTiling(false, true));
    return outputs;
}

std::tuple<Tensor, Tensor, Tensor> PackedGradients(const Tensor& dOut, const Tensor& out, const Tensor& lse,
                                                   const Tensor& q, const Tensor& k, const Tensor& v,
                                                   const Tensor& queryOffsets, const Tensor& keyOffsets,
                                                   const Tensor& chosen, double scale, int64_t left, int64_t right,
                                                   double softcap, int64_t denseLength) {
    const Inputs in{q, k, v, {}, {scale, left, right, softcap}, queryOffsets, keyOffsets};
    Check(kPacked, in);
    const Gradients gradients = GradientsOf(in);
    if (!q.is_meta()) {
        SparseAttention attention(kPacked, NoShorter(in, denseLength), chosen);
        attention.PrepareBackward(dOut, {out, lse}, gradients);
        attention.RunTileLoop(TileLoop::kQueryGradient, attention.SparseLaunch(SparseStage::kQueryGradient),
                              attention.ByToken());
        attention.KeyGradients();
    }
    if (!q.is_meta() && denseLength > 0) {
        Attention dense(kPacked, Shorter(in, denseLength));
        dense.PrepareBackward(dOut, {out, lse}, gradients);
        dense.DenseBackward();
    }
    return {std::get<0>(gradients), std::get<1>(gradients), std::get<2>(gradients)};
}

Outputs Paged(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& queryOffsets, const Tensor& keyOffsets,
              const Tensor& pages, const Tensor& chosen, double scale, int64_t left, int64_t right, double softcap) {
    return Attend(kPacked, {q, k, v, {}, {scale, left, right, softcap}, queryOffsets, keyOffsets, {pages}}, chosen);
}

Outputs Cached(const Tensor& q, const Tensor& keyCache, const Tensor& valueCache, const OptionalTensor& lengths,
               const OptionalTensor& rows, const OptionalTensor& starts, const OptionalTensor& pages,
               const Tensor& chosen, c10::SymInt added, double scale, int64_t left, int64_t right, double softcap) {
    const Cache cache{pages, lengths, rows, starts, q.is_meta() ? 0 : added.expect_int()};
    return Attend(kCached, {q, keyCache, valueCache, {}, {scale, left, right, softcap}, {}, {}, cache}, chosen);
}

void RecordPacked(Recording& call) {
    Record(call);
    call.Keep({"cu_seqlens_q", "cu_seqlens_k", "topk_idx"});
}

void DifferentiatePacked(Backward& call) {
    call.Give({"q", "k", "v"}, call.Run("infllm_backward", {{"d_out", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Packed>(
        library, kPacked,
        "infllm_forward(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor "
        "topk_idx, float scale, int left, int right, float softcap, int dense_len=0) -> (Tensor out, Tensor lse)")
        .Limits(kLimits)
        .Differentiated({RecordPacked, DifferentiatePacked});
    DefineBackward<PackedGradients>(library,
                                    "infllm_backward(Tensor d_out, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor "
                                    "v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor topk_idx, float scale, int "
                                    "left, int right, float softcap, int dense_len=0) -> (Tensor, Tensor, Tensor)");
    Define<Paged>(
        library, kPacked,
        "infllm_paged(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor block_table, "
        "Tensor topk_idx, float scale, int left, int right, float softcap) -> (Tensor out, Tensor lse)");
    Define<Cached>(library, kCached,
                   "infllm_cached(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? cache_seqlens, Tensor? "
                   "cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, Tensor topk_idx, SymInt added, float "
                   "scale, int left, int right, float softcap) -> (Tensor out, Tensor lse)")
        .Limits(kLimits);
    Define<AppendToCache<kCached>>(
        library, kCached,
        "infllm_cache_append(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? rotary_cos, "
        "Tensor? rotary_sin, Tensor cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? "
        "block_table, bool interleaved, bool queries_advance) -> Tensor");
}

}  // namespace
}  // namespace mindspeed_ops::attention
