#include "attention.h"

#include "partials.h"

namespace mindspeed_ops::attention {

constexpr const char* kBatched = "flash_attn_func";
constexpr const char* kPacked = "flash_attn_varlen_func";
constexpr const char* kBatchedKv = "flash_attn_kvpacked_func";
constexpr const char* kPackedKv = "flash_attn_varlen_kvpacked_func";
constexpr const char* kBatchedQkv = "flash_attn_qkvpacked_func";
constexpr const char* kPackedQkv = "flash_attn_varlen_qkvpacked_func";
constexpr const char* kCached = "flash_attn_with_kvcache";
constexpr const char* kPrefill = "fused_paged_prefill";

Results Attend(const char* op, const Inputs& in, bool keepResidual) {
    Check(op, in);
    const Results results = ResultsOf(in, keepResidual);
    if (!in.q.is_meta()) AttentionForward(op, in).RunDense(results);
    return results;
}

Outputs Forward(const char* op, const Inputs& in) {
    return WithoutResidual(Attend(op, in, false));
}

void Backpropagate(const char* op, const Inputs& in, const Upstream& upstream, const Gradients& gradients) {
    Check(op, in);
    if (!in.q.is_meta()) AttentionBackward(op, in, upstream, gradients).RunDense();
}

// This is one of the tensors in a stack [..., 2 or 3, head, channel]. The kernels read and write it in place.
Tensor PartOf(const Tensor& stack, int64_t index) {
    return stack.select(-3, index);
}

// The next three give a forward and a backward for each way to pass q, k and v. A batch has no `Offsets`.
template <const char* const& op, typename... Offsets>
struct Apart {
    static Results Forward(const Tensor& q, const Tensor& k, const Tensor& v, const Offsets&... offsets,
                           const OptionalTensor& sinks, double scale, int64_t left, int64_t right, double softcap,
                           bool keepResidual) {
        return Attend(op, {q, k, v, sinks, {scale, left, right, softcap}, offsets...}, keepResidual);
    }

    static Gradients Backward(const Tensor& dOut, const Tensor& out, const Tensor& lse, const Tensor& q,
                              const Tensor& k, const Tensor& v, const Offsets&... offsets, const OptionalTensor& sinks,
                              double scale, int64_t left, int64_t right, double softcap, const OptionalTensor& residual,
                              const OptionalTensor& dLse) {
        const Inputs in{q, k, v, sinks, {scale, left, right, softcap}, offsets...};
        const Gradients gradients = GradientsOf(in);
        Backpropagate(op, in, {dOut, out, lse, residual, dLse}, gradients);
        return gradients;
    }
};

template <const char* const& op, typename... Offsets>
struct StackedKv {
    static Results Forward(const Tensor& q, const Tensor& kv, const Offsets&... offsets, const OptionalTensor& sinks,
                           double scale, int64_t left, int64_t right, double softcap, bool keepResidual) {
        return Attend(op, {q, PartOf(kv, 0), PartOf(kv, 1), sinks, {scale, left, right, softcap}, offsets...},
                      keepResidual);
    }

    static std::tuple<Tensor, Tensor, Tensor> Backward(const Tensor& dOut, const Tensor& out, const Tensor& lse,
                                                       const Tensor& q, const Tensor& kv, const Offsets&... offsets,
                                                       const OptionalTensor& sinks, double scale, int64_t left,
                                                       int64_t right, double softcap, const OptionalTensor& residual,
                                                       const OptionalTensor& dLse) {
        const Tensor dq = OutputLike(q), dkv = OutputLike(kv), dSinks = GradientOf(sinks, q);
        Backpropagate(op, {q, PartOf(kv, 0), PartOf(kv, 1), sinks, {scale, left, right, softcap}, offsets...},
                      {dOut, out, lse, residual, dLse}, {dq, PartOf(dkv, 0), PartOf(dkv, 1), dSinks});
        return {dq, dkv, dSinks};
    }
};

template <const char* const& op, typename... Offsets>
struct StackedQkv {
    static Inputs Unstack(const Tensor& qkv, const Offsets&... offsets, const OptionalTensor& sinks, Scoring scoring) {
        if (qkv.is_cpu()) (CheckOffsets(op, "cu_seqlens", offsets, qkv.size(0)), ...);
        return {PartOf(qkv, 0), PartOf(qkv, 1), PartOf(qkv, 2), sinks, scoring, offsets..., offsets...};
    }

    static Results Forward(const Tensor& qkv, const Offsets&... offsets, const OptionalTensor& sinks, double scale,
                           int64_t left, int64_t right, double softcap, bool keepResidual) {
        return Attend(op, Unstack(qkv, offsets..., sinks, {scale, left, right, softcap}), keepResidual);
    }

    static Outputs Backward(const Tensor& dOut, const Tensor& out, const Tensor& lse, const Tensor& qkv,
                            const Offsets&... offsets, const OptionalTensor& sinks, double scale, int64_t left,
                            int64_t right, double softcap, const OptionalTensor& residual, const OptionalTensor& dLse) {
        const Tensor dqkv = OutputLike(qkv), dSinks = GradientOf(sinks, qkv);
        Backpropagate(op, Unstack(qkv, offsets..., sinks, {scale, left, right, softcap}),
                      {dOut, out, lse, residual, dLse}, {PartOf(dqkv, 0), PartOf(dqkv, 1), PartOf(dqkv, 2), dSinks});
        return {dqkv, dSinks};
    }
};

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
    const Tensor out = std::get<0>(ResultsOf(in, false)), lse = Output(q, RowShape(q), at::kFloat);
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

    AttentionForward attention(kPrefill, in);
    AttentionPlan& plan = attention.plan;
    ForwardTensors& tensors = attention.tensors;
    const Tiling fresh = attention.DenseTiling(false, false);
    plan.shape.keys.tokens = plan.shape.cache.capacity = context;
    plan.shape.right = kUnbounded;
    Tiling cached = attention.DenseTiling(false, true);
    // Each row has a part from the new keys, so none is whole.
    if (cached.whole > 0) cached = attention.Split(attention.DenseTiling(false, false));
    cached.splits = std::min<int64_t>(cached.splits, kMaxSplits - 1);
    attention.PrepareSplits(1 + cached.splits);
    const AttentionPlan whole = plan;
    const ForwardTensors firstSplit = tensors;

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
    attention.RunTileLoop(TileLoop::kShortForward, attention.Stage(ForwardStage::kAttendVllmPages), cached);

    plan = whole;
    plan.shape.keys.tokens = k.size(0);
    plan.shape.right = 0;
    tensors.splitOut.address += cached.splits * tensors.splitOutStride * sizeof(float);
    tensors.splitLse.address += cached.splits * tensors.splitLseStride * sizeof(float);
    attention.RunTileLoop(TileLoop::kForward, attention.Stage(ForwardStage::kAttend), fresh);

    plan = whole;
    tensors = firstSplit;
    plan.resident = attention.MostResident();
    attention.Combine({out, lse.t(), OutputLike(out, false)}, 1 + cached.splits);
    return {out, lse};
}

void Record(Recording& call, Names arguments) {
    call.Track(call.Result(0));
    call.Track(call.Result(1));
    call.Keep(arguments);
    call.Keep({"out"});
    call.KeepCopies({"lse"});
    if (call["keep_residual"].toBool()) call.Keep({"residual"});
}

void Differentiate(Backward& call, std::string_view kernel, Names arguments) {
    const Tensor dOut = call.UpstreamOrZeros(0, call["out"].toTensor());
    call.Give(arguments, call.Run(kernel, {{"d_out", dOut}, {"d_lse", call.Upstream(1)}}));
}

// Each schema is given up to the arguments that all forms share. `gradients` are the backward's results.
template <typename Form>
void DefineForm(torch::Library& library, const char* op, const char* forward, const char* backward,
                const char* gradients, const std::vector<Limit>& limits, Derivative derivative) {
    const char* shared = ", Tensor? s_aux, float scale, int left, int right, float softcap, ";
    const char* results = "bool keep_residual=True) -> (Tensor out, Tensor lse, Tensor residual)";
    Define<Form::Forward>(library, op, c10::str(forward, shared, results).c_str())
        .Limits(limits)
        .Differentiated(derivative);
    DefineBackward<Form::Backward>(
        library, c10::str(backward, shared, "Tensor? residual=None, Tensor? d_lse=None) -> ", gradients).c_str());
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const std::vector<Limit> stackLimits{{"D", 1, kMaxHeadDim}, {"Hq", 1, kMaxQueryHeads}};
    DefineForm<Apart<kBatched>>(
        library, kBatched, "flash_attn_forward(Tensor q, Tensor k, Tensor v",
        "flash_attn_backward(Tensor d_out, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v",
        "(Tensor dq, Tensor dk, Tensor dv, Tensor ds_aux)", kLimits,
        {[](Recording& call) { Record(call, {"q", "k", "v", "s_aux"}); },
         [](Backward& call) { Differentiate(call, "flash_attn_backward", {"q", "k", "v", "s_aux"}); }});
    DefineForm<Apart<kPacked, Tensor, Tensor>>(
        library, kPacked,
        "flash_attn_varlen_forward(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k",
        "flash_attn_varlen_backward(Tensor d_out, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, Tensor "
        "cu_seqlens_q, Tensor cu_seqlens_k",
        "(Tensor dq, Tensor dk, Tensor dv, Tensor ds_aux)", kLimits,
        {[](Recording& call) { Record(call, {"q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "s_aux"}); },
         [](Backward& call) { Differentiate(call, "flash_attn_varlen_backward", {"q", "k", "v", "s_aux"}); }});
    DefineForm<StackedKv<kBatchedKv>>(
        library, kBatchedKv, "flash_attn_kvpacked_forward(Tensor q, Tensor kv",
        "flash_attn_kvpacked_backward(Tensor d_out, Tensor out, Tensor lse, Tensor q, Tensor kv",
        "(Tensor dq, Tensor dkv, Tensor ds_aux)", stackLimits,
        {[](Recording& call) { Record(call, {"q", "kv", "s_aux"}); },
         [](Backward& call) { Differentiate(call, "flash_attn_kvpacked_backward", {"q", "kv", "s_aux"}); }});
    DefineForm<StackedKv<kPackedKv, Tensor, Tensor>>(
        library, kPackedKv,
        "flash_attn_varlen_kvpacked_forward(Tensor q, Tensor kv, Tensor cu_seqlens_q, Tensor cu_seqlens_k",
        "flash_attn_varlen_kvpacked_backward(Tensor d_out, Tensor out, Tensor lse, Tensor q, Tensor kv, Tensor "
        "cu_seqlens_q, Tensor cu_seqlens_k",
        "(Tensor dq, Tensor dkv, Tensor ds_aux)", stackLimits,
        {[](Recording& call) { Record(call, {"q", "kv", "cu_seqlens_q", "cu_seqlens_k", "s_aux"}); },
         [](Backward& call) { Differentiate(call, "flash_attn_varlen_kvpacked_backward", {"q", "kv", "s_aux"}); }});
    DefineForm<StackedQkv<kBatchedQkv>>(
        library, kBatchedQkv, "flash_attn_qkvpacked_forward(Tensor qkv",
        "flash_attn_qkvpacked_backward(Tensor d_out, Tensor out, Tensor lse, Tensor qkv",
        "(Tensor dqkv, Tensor ds_aux)", stackLimits,
        {[](Recording& call) { Record(call, {"qkv", "s_aux"}); },
         [](Backward& call) { Differentiate(call, "flash_attn_qkvpacked_backward", {"qkv", "s_aux"}); }});
    DefineForm<StackedQkv<kPackedQkv, Tensor>>(
        library, kPackedQkv, "flash_attn_varlen_qkvpacked_forward(Tensor qkv, Tensor cu_seqlens",
        "flash_attn_varlen_qkvpacked_backward(Tensor d_out, Tensor out, Tensor lse, Tensor qkv, Tensor cu_seqlens",
        "(Tensor dqkv, Tensor ds_aux)", stackLimits,
        {[](Recording& call) { Record(call, {"qkv", "cu_seqlens", "s_aux"}); },
         [](Backward& call) { Differentiate(call, "flash_attn_varlen_qkvpacked_backward", {"qkv", "s_aux"}); }});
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
