// InfLLM's stage 2.
#include "attention/attention.h"
#include "op_kernel/sparse_attention/infllm/plan.h"

namespace mindspeed_ops::attention {
namespace {

constexpr const char* kPacked = "infllmv2_attn_varlen_func";
constexpr const char* kCached = "infllmv2_attn_with_kvcache";

// `Direction` is AttentionForward or AttentionBackward.
template <typename Direction>
class SparseAttention : public Direction {
    using Direction::call;
    using Direction::plan;
    using Direction::Scratch;

public:
    // `chosen` is [key head, token, K], or [sequence, key head, token, K].
    template <typename... Rest>
    SparseAttention(const char* op, const Inputs& in, const Tensor& chosen, const Rest&... rest)
        : Direction(op, in, rest...) {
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
        MakeLists(ListsStage::kSortBlocks, rows);
    }

    void Attend(const Results& results) {
        this->Run(results, this->LaunchOf(MINDSPEED_CATLASS(infllm_forward), lists_), this->Split(ByToken()));
    }

    void Backpropagate() {
        const auto launcher = MINDSPEED_CATLASS(infllm_backward);
        this->FindStatistics();
        this->RunTileLoop(TileLoop::kQueryGradient, this->LaunchOf(launcher, lists_, false), ByToken());
        const AttentionShape& shape = plan.shape;
        const int64_t tasks = shape.keyHeads * (this->MostKeys() / kSparseBlock + shape.sequences + 1);
        FindChoosers(tasks);
        this->RunTileLoop(TileLoop::kKeyGradient, this->LaunchOf(launcher, lists_, true),
                          {kSparseBlock, plan.allQueries * shape.group, tasks});
    }

private:
    // A task has the heads of one token, or an equal share of them.
    Tiling ByToken() const {
        const AttentionShape& shape = plan.shape;
        int64_t resident = std::min(shape.group, this->MostResident());
        while (shape.group % resident != 0) --resident;
        return {resident, std::min<int64_t>(this->MostKeys(), lists_.width * kSparseBlock),
                plan.allQueries * shape.keyHeads * shape.group / resident};
    }

    void FindChoosers(int64_t tasks) {
        const int64_t entries = plan.shape.keyHeads * plan.allQueries * lists_.width;
        lists_.counts = call.Writes("the choosers' counts", Scratch({tasks, 2}, at::kInt));
        MakeLists(ListsStage::kCountChoosers, tasks);
        lists_.bounds = call.Writes("the choosers' bounds", Scratch({tasks, 2, 2}, at::kInt));
        lists_.choosers = call.Writes("the choosers", Scratch({entries}, at::kInt));
        MakeLists(ListsStage::kListChoosers, tasks);
    }

    void MakeLists(ListsStage stage, int64_t tasks) {
        ListsPlan byToken{plan, lists_, stage};
        byToken.attention.shape.group = 1;
        call.Launch(MINDSPEED_CATLASS(infllm_lists), byToken, call.Blocks(tasks));
        call.KeepWritten(0);
    }

    BlockLists lists_{};
};

Results AttendToChosen(const char* op, const Inputs& in, const Tensor& chosen, bool keepResidual = false) {
    Check(op, in);
    const Results results = ResultsOf(in, keepResidual);
    if (!in.q.is_meta()) SparseAttention<AttentionForward>(op, in, chosen).Attend(results);
    return results;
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

Results Packed(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& queryOffsets, const Tensor& keyOffsets,
               const Tensor& chosen, double scale, int64_t left, int64_t right, double softcap, int64_t denseLength,
               bool keepResidual) {
    const Inputs in{q, k, v, {}, {scale, left, right, softcap}, queryOffsets, keyOffsets};
    const Results results = AttendToChosen(kPacked, NoShorter(in, denseLength), chosen, keepResidual);
    if (!q.is_meta() && denseLength > 0) AttentionForward(kPacked, Shorter(in, denseLength)).RunDense(results);
    return results;
}

std::tuple<Tensor, Tensor, Tensor> PackedGradients(const Tensor& dOut, const Tensor& out, const Tensor& lse,
                                                   const Tensor& q, const Tensor& k, const Tensor& v,
                                                   const Tensor& queryOffsets, const Tensor& keyOffsets,
                                                   const Tensor& chosen, double scale, int64_t left, int64_t right,
                                                   double softcap, int64_t denseLength, const OptionalTensor& residual,
                                                   const OptionalTensor& dLse) {
    const Inputs in{q, k, v, {}, {scale, left, right, softcap}, queryOffsets, keyOffsets};
    Check(kPacked, in);
    const Gradients gradients = GradientsOf(in);
    if (!q.is_meta()) {
        const Upstream upstream{dOut, out, lse, residual, dLse};
        SparseAttention<AttentionBackward>(kPacked, NoShorter(in, denseLength), chosen, upstream, gradients)
            .Backpropagate();
        if (denseLength > 0) AttentionBackward(kPacked, Shorter(in, denseLength), upstream, gradients).RunDense();
    }
    return {std::get<0>(gradients), std::get<1>(gradients), std::get<2>(gradients)};
}

Outputs Paged(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& queryOffsets, const Tensor& keyOffsets,
              const Tensor& pages, const Tensor& chosen, double scale, int64_t left, int64_t right, double softcap) {
    return WithoutResidual(AttendToChosen(
        kPacked, {q, k, v, {}, {scale, left, right, softcap}, queryOffsets, keyOffsets, {pages}}, chosen));
}

Outputs Cached(const Tensor& q, const Tensor& keyCache, const Tensor& valueCache, const OptionalTensor& lengths,
               const OptionalTensor& rows, const OptionalTensor& starts, const OptionalTensor& pages,
               const Tensor& chosen, c10::SymInt added, double scale, int64_t left, int64_t right, double softcap) {
    const Cache cache{pages, lengths, rows, starts, q.is_meta() ? 0 : added.expect_int()};
    return WithoutResidual(
        AttendToChosen(kCached, {q, keyCache, valueCache, {}, {scale, left, right, softcap}, {}, {}, cache}, chosen));
}

void RecordPacked(Recording& call) {
    Record(call, {"q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "topk_idx"});
}

void DifferentiatePacked(Backward& call) {
    Differentiate(call, "infllm_backward", {"q", "k", "v"});
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Packed>(library, kPacked,
                   "infllm_forward(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor "
                   "topk_idx, float scale, int left, int right, float softcap, int dense_len=0, bool "
                   "keep_residual=True) -> (Tensor out, Tensor lse, Tensor residual)")
        .Limits(kLimits)
        .Differentiated({RecordPacked, DifferentiatePacked});
    DefineBackward<PackedGradients>(library,
                                    "infllm_backward(Tensor d_out, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor "
                                    "v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor topk_idx, float scale, int "
                                    "left, int right, float softcap, int dense_len=0, Tensor? residual=None, Tensor? "
                                    "d_lse=None) -> (Tensor, Tensor, Tensor)");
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
