#include "attention.h"

namespace mindspeed_ops::attention {

constexpr const char* kBatched = "flash_attn_func";
constexpr const char* kPacked = "flash_attn_varlen_func";
constexpr const char* kCached = "flash_attn_with_kvcache";
constexpr const char* kPrefill = "fused_paged_prefill";

Outputs Forward(const char* op, const Inputs& in) {
    Check(op, in);
    const Outputs outputs = OutputsOf(in);
    if (in.q.is_meta()) return outputs;
    Attention attention(op, in);
    attention.Forward(outputs, attention.LaunchOf(ForwardStage::kAttend), attention.DenseTiling(false, true));
    return outputs;
}

Gradients Backpropagate(const char* op, const Tensor& dOut, const Outputs& outputs, const Inputs& in) {
    Check(op, in);
    const Gradients gradients = GradientsOf(in);
    if (in.q.is_meta()) return gradients;
    Attention attention(op, in);
    attention.PrepareBackward(dOut, outputs, gradients);
    attention.DenseBackward();
    return gradients;
}

Outputs Batched(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& sinks, double scale,
                int64_t left, int64_t right, double softcap) {
    return Forward(kBatched, {q, k, v, sinks, {scale, left, right, softcap}});
}

Gradients BatchedGradients(const Tensor& dOut, const Tensor& out, const Tensor& lse, const Tensor& q, const Tensor& k,
                           const Tensor& v, const OptionalTensor& sinks, double scale, int64_t left, int64_t right,
                           double softcap) {
    return Backpropagate(kBatched, dOut, {out, lse}, {q, k, v, sinks, {scale, left, right, softcap}});
}

Outputs Packed(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& queryOffsets, const Tensor& keyOffsets,
               const OptionalTensor& sinks, double scale, int64_t left, int64_t right, double softcap) {
    return Forward(kPacked, {q, k, v, sinks, {scale, left, right, softcap}, queryOffsets, keyOffsets});
}

Gradients PackedGradients(const Tensor& dOut, const Tensor& out, const Tensor& lse, const Tensor& q, const Tensor& k,
                          const Tensor& v, const Tensor& queryOffsets, const Tensor& keyOffsets,
                          const OptionalTensor& sinks, double scale, int64_t left, int64_t right, double softcap) {
    return Backpropagate(kPacked, dOut, {out, lse},
                         {q, k, v, sinks, {scale, left, right, softcap}, queryOffsets, keyOffsets});
}

Outputs Paged(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& queryOffsets, const Tensor& keyOffsets,
              const Tensor& pages, const OptionalTensor& sinks, double scale, int64_t left, int64_t right,
              double softcap) {
    return Forward(kPacked, {q, k, v, sinks, {scale, left, right, softcap}, queryOffsets, keyOffsets, {pages}});
}

Outputs Cached(const Tensor& q, const Tensor& keyCache, const Tensor& valueCache, const OptionalTensor& lengths,
               const OptionalTensor& rows, const OptionalTensor& starts, const OptionalTensor& pages,
               const OptionalTensor& sinks, c10::SymInt added, double scale, int64_t left, int64_t right,
               double softcap) {
    const Cache cache{pages, lengths, rows, starts, q.is_meta() ? 0 : added.expect_int()};
    return Forward(kCached, {q, keyCache, valueCache, sinks, {scale, left, right, softcap}, {}, {}, cache});
}

// The cached keys and the new ones lie differently, so each has a launch, as two splits of the keys.
Outputs Prefill(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& keyCache, const Tensor& valueCache,
                const Tensor& pages, c10::SymInt contextLength, double scale) {
    const Inputs in{q, k, v, {}, {scale, -1, 0}};
    Check(kPrefill, in);
    TORCH_CHECK_VALUE((keyCache.sym_size(2) * 8).sym_eq(q.sym_size(2)).expect_true(__FILE__, __LINE__), kPrefill,
                      ": key_cache must have the ", q.sym_size(2), " channels of query, got ", keyCache.sym_sizes());
    const Tensor out = std::get<0>(OutputsOf(in)), lse = Output(q, RowShape(q), at::kFloat);
    if (q.is_meta()) return {out, lse};

    const int64_t context = contextLength.expect_int(), blocks = keyCache.size(0), page = keyCache.size(3);
    TORCH_CHECK_VALUE(page > 0 && page % kPitchMultiple == 0, kPrefill,
                      ": the kernel takes pages of a multiple of 16 tokens, got ", page);
    const int64_t capacity = blocks > 0 ? pages.size(0) * page : 0;
    TORCH_CHECK_VALUE(context >= 0 && context <= capacity, kPrefill, ": context_len must lie between 0 and the ",
                      capacity, " tokens that block_table holds, got ", context);
    for (const int64_t id : EntriesOf(pages.narrow(0, 0, context > 0 ? CeilDiv(context, page) : 0)))
        TORCH_CHECK_VALUE(id >= 0 && id < blocks, kPrefill, ": within context_len, block_table must name one of the ",
                          blocks, " blocks, got ", id);

    Attention attention(kPrefill, in);
    AttentionPlan& plan = attention.plan;
    const Tiling fresh = attention.DenseTiling(false, false);
    plan.shape.keys.tokens = plan.shape.cache.capacity = context;
    plan.shape.right = kUnbounded;
    Tiling cached = attention.DenseTiling(false, true);
    // Each row has a part from the new keys, so none is whole.
    if (cached.whole > 0) cached = attention.Split(attention.DenseTiling(false, false));
    cached.splits = std::min<int64_t>(cached.splits, kMaxSplits - 1);
    attention.PrepareSplits(1 + cached.splits);
    const AttentionPlan whole = plan;

    // Each page of a head is dense, and the pages and heads may lie anywhere.
    const auto describe = [&](const char* name, const Tensor& given, int64_t tokenStride) {
        const bool hasDensePages = given.numel() == 0 || given[0][0].is_contiguous();
        const Tensor cache = hasDensePages ? device::Plain(given) : Dense(given);
        return HeadTensor{attention.call.Reads(name, cache), cache.stride(0), tokenStride, cache.stride(1),
                          plan.q.type};
    };
    plan.k = describe("key_cache", keyCache, keyCache.size(4));
    plan.v = describe("value_cache", valueCache, 1);
    plan.shape.cache = {
        {}, {}, {}, attention.call.ReadsIndices("block_table", pages), 0, blocks, page, pages.size(0), context};
    attention.RunTileLoop(TileLoop::kShortForward, attention.LaunchOf(ForwardStage::kAttendVllmPages), cached);

    plan = whole;
    plan.shape.keys.tokens = k.size(0);
    plan.shape.right = 0;
    plan.splitOut.address += cached.splits * plan.splitOutStride * sizeof(float);
    plan.splitLse.address += cached.splits * plan.splitLseStride * sizeof(float);
    attention.RunTileLoop(TileLoop::kForward, attention.LaunchOf(ForwardStage::kAttend), fresh);

    plan = whole;
    plan.resident = attention.MostResident();
    attention.Combine(out, lse.t(), 1 + cached.splits);
    return {out, lse};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"q", "k", "v", "out"});
    call.KeepCopies({"lse"});
}

void RecordBatched(Recording& call) {
    Record(call);
    call.Keep({"s_aux"});
}

void RecordPacked(Recording& call) {
    Record(call);
    call.Keep({"s_aux", "cu_seqlens_q", "cu_seqlens_k"});
}

void DifferentiateBatched(Backward& call) {
    call.Give({"q", "k", "v", "s_aux"}, call.Run("flash_attn_backward", {{"d_out", call.Upstream(0)}}));
}

void DifferentiatePacked(Backward& call) {
    call.Give({"q", "k", "v", "s_aux"}, call.Run("flash_attn_varlen_backward", {{"d_out", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Batched>(library, kBatched,
                    "flash_attn_forward(Tensor q, Tensor k, Tensor v, Tensor? s_aux, float scale, int left, int right, "
                    "float softcap) -> (Tensor out, Tensor lse)")
        .Limits(kLimits)
        .Differentiated({RecordBatched, DifferentiateBatched});
    DefineBackward<BatchedGradients>(
        library,
        "flash_attn_backward(Tensor d_out, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, Tensor? s_aux, float "
        "scale, int left, int right, float softcap) -> (Tensor, Tensor, Tensor, Tensor)");
    Define<Packed>(library, kPacked,
                   "flash_attn_varlen_forward(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
                   "Tensor? s_aux, float scale, int left, int right, float softcap) -> (Tensor out, Tensor lse)")
        .Limits(kLimits)
        .Differentiated({RecordPacked, DifferentiatePacked});
    DefineBackward<PackedGradients>(library,
                                    "flash_attn_varlen_backward(Tensor d_out, Tensor out, Tensor lse, Tensor q, Tensor "
                                    "k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor? s_aux, float "
                                    "scale, int left, int right, float softcap) -> (Tensor, Tensor, Tensor, Tensor)");
    Define<Paged>(
        library, kPacked,
        "flash_attn_paged(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor block_table, "
        "Tensor? s_aux, float scale, int left, int right, float softcap) -> (Tensor out, Tensor lse)");
    Define<Cached>(library, kCached,
                   "flash_attn_cached(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? cache_seqlens, Tensor? "
                   "cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, Tensor? s_aux, SymInt added, float "
                   "scale, int left, int right, float softcap) -> (Tensor out, Tensor lse)")
        .Limits(kLimits);
    Define<AppendToCache<kCached>>(
        library, kCached,
        "kv_cache_append(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? rotary_cos, "
        "Tensor? rotary_sin, Tensor cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? "
        "block_table, bool interleaved, bool queries_advance) -> Tensor");
    Define<Prefill>(
        library, kPrefill,
        "fused_paged_prefill_kernel(Tensor query, Tensor key_new, Tensor value_new, Tensor key_cache, "
        "Tensor value_cache, Tensor block_table, SymInt context_len, float scale) -> (Tensor out, Tensor lse)")
        .Limits(kLimits);
}

}  // namespace mindspeed_ops::attention
