#include "op_kernel/sparse_attention/mqa_logits/plan.h"
#include "span.h"
#include "workspace.h"

namespace mindspeed_ops::mqa_logits {

constexpr const char* kContiguous = "fp8_mqa_logits";
constexpr const char* kPaged = "fp8_paged_mqa_logits";

MqaIndices Indices(DirectCall& call, const char* name, const Tensor& tensor) {
    return {call.Reads(name, Dense(tensor)), call.IndexBytes(tensor)};
}

void CheckHeads(const char* op, const Tensor& q, const c10::SymInt& width) {
    TORCH_CHECK_VALUE(q.sym_size(-2) >= 1 && q.sym_size(-2) <= kMqaProductRows && q.sym_size(-1) >= 1 &&
                          q.sym_size(-1) <= kMqaMostDim,
                      op, ": the kernel takes 1 to ", kMqaProductRows, " heads of 1 to ", kMqaMostDim, ", got ",
                      q.sym_sizes());
    TORCH_CHECK_VALUE(width >= 0, op, ": the width of the logits must not be negative, got ", width);
}

// The plan has its keys, its bounds and the queries of a task.
void Launch(DirectCall& call, MqaLogitsPlan& plan, const Tensor& q, const Tensor& weights, const Tensor& logits) {
    plan.q = call.Reads("q", Dense(q));
    plan.weights = call.Reads("weights", Dense(weights));
    plan.weightType = call.TypeOf("weights", weights);
    plan.logits = call.Writes("the logits", logits);
    plan.queryCount = logits.size(0);
    plan.width = logits.size(1);
    plan.heads = q.size(-2);
    plan.dim = q.size(-1);
    const int64_t across = (std::max(plan.compressed ? plan.keyCount : 0, plan.width) - 1) / kMqaTaskKeys + 1;
    const int64_t blocks = call.Blocks(((plan.queryCount - 1) / plan.taskQueries + 1) * across);
    Workspace(blocks)
        .Add(plan.decodedQueries, kMqaSlots, 2 * plan.taskQueries * plan.heads * plan.dim)
        .Add(plan.decodedKeys, kMqaSlots, 2 * kMqaStepKeys * plan.dim)
        .Add(plan.scores, kMqaSlots, kMqaProductRows * kMqaStepKeys * sizeof(float))
        .Allocate(call, q);
    call.Launch(MINDSPEED_CATLASS(mqa_logits), plan, blocks);
}

void CheckRowsFit(const Tensor& starts, const Tensor& ends, int64_t keys, int64_t width) {
    const std::vector<int64_t> first = EntriesOf(starts), last = EntriesOf(ends);
    for (size_t i = 0; i < first.size(); ++i) {
        const int64_t seen = std::clamp<int64_t>(last[i], 0, keys) - std::clamp<int64_t>(first[i], 0, keys);
        TORCH_CHECK_VALUE(seen <= width, kContiguous, ": max_seqlen_k must cover the keys that each query sees, got ",
                          width, " for ", seen);
    }
}

Tensor Contiguous(const Tensor& q, const Tensor& kv, const Tensor& kvScales, const Tensor& weights,
                  const Tensor& starts, const Tensor& ends, c10::SymInt maxSeqlenK) {
    CheckHeads(kContiguous, q, maxSeqlenK);
    const bool compressed = maxSeqlenK > 0;
    const Tensor logits = Output(q, {q.sym_size(0), compressed ? maxSeqlenK : kv.sym_size(0)}, at::kFloat);
    if (q.is_meta() || logits.numel() == 0) return logits;
    if (compressed) CheckRowsFit(starts, ends, kv.size(0), logits.size(1));
    DirectCall call(kContiguous, q);
    MqaLogitsPlan plan{};
    plan.keys = call.Reads("kv", Dense(kv));
    plan.keyScales = call.Reads("the scales of kv", Dense(kvScales));
    plan.keyCount = kv.size(0);
    plan.starts = Indices(call, "cu_seq_len_k_start", starts);
    plan.ends = Indices(call, "cu_seq_len_k_end", ends);
    plan.queriesPerEnd = 1;
    plan.taskQueries = std::min<int64_t>(kMqaTaskQueries, kMqaTaskHeads / q.size(1));
    plan.compressed = compressed;
    Launch(call, plan, q, weights, logits);
    return logits;
}

void CheckPages(const Tensor& lengths, const Tensor& table, int64_t pages, int64_t width) {
    const std::vector<int64_t> ends = EntriesOf(lengths), ids = EntriesOf(table);
    const int64_t capacity = table.size(1) * kMqaPageKeys;
    for (size_t i = 0; i < ends.size(); ++i) {
        TORCH_CHECK_VALUE(ends[i] >= 0 && ends[i] <= capacity, kPaged, ": context_lens must be 0 to the ", capacity,
                          " keys that block_table has room for, got ", ends[i]);
        TORCH_CHECK_VALUE(ends[i] <= width, kPaged, ": max_context_len must cover each of context_lens, got ", width,
                          " for ", ends[i]);
        for (int64_t key = 0; key < ends[i]; key += kMqaPageKeys) {
            const int64_t id = ids[i / lengths.size(1) * table.size(1) + key / kMqaPageKeys];
            TORCH_CHECK_VALUE(id >= 0 && id < pages, kPaged, ": block_table must name blocks below ", pages, ", got ",
                              id);
        }
    }
}

// `lengths` has one column for all of a sequence's queries, or one for each.
Tensor Paged(const Tensor& q, const Tensor& cache, const Tensor& weights, const Tensor& lengths, const Tensor& table,
             c10::SymInt width) {
    CheckHeads(kPaged, q, width);
    const c10::SymInt queries = q.sym_size(1);
    TORCH_CHECK_VALUE(queries <= kMqaTaskQueries && queries * q.sym_size(2) <= kMqaTaskHeads, kPaged,
                      ": the kernel takes up to ", kMqaTaskQueries, " queries with ", kMqaTaskHeads,
                      " heads in all for each sequence, got ", q.sym_sizes());
    TORCH_CHECK_VALUE(lengths.sym_size(1) == 1 || lengths.sym_size(1) == queries, kPaged,
                      ": context_lens must have shape [B, 1] or [B, n], got ", lengths.sym_sizes());
    const Tensor logits = Output(q, {q.sym_size(0) * queries, width}, at::kFloat);
    if (q.is_meta()) return logits;
    CheckPages(lengths, table, cache.size(0), logits.size(1));
    if (logits.numel() == 0) return logits;
    DirectCall call(kPaged, q);
    MqaLogitsPlan plan{};
    const std::optional<RowSpan> span = SpanOfRows(cache, 1);
    plan.keys = call.Reads("fused_kv_cache", span ? span->elements : Dense(cache));
    plan.keyScales = plan.keys + kMqaPageKeys * q.size(3);
    plan.pageCount = cache.size(0);
    plan.pageBytes = span ? span->stride : kMqaPageKeys * cache.size(3);
    plan.keyCount = plan.pageCount == 0 ? 0 : table.size(1) * kMqaPageKeys;
    plan.table = Indices(call, "block_table", table);
    plan.ends = Indices(call, "context_lens", lengths);
    plan.taskQueries = q.size(1);
    plan.queriesPerEnd = q.size(1) / lengths.size(1);
    Launch(call, plan, q, weights, logits);
    return logits;
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const Limit heads{"H", 1, kMqaProductRows}, dim{"D", 1, kMqaMostDim};
    Define<Contiguous>(library, kContiguous,
                       "fp8_mqa_logits_kernel(Tensor q, Tensor kv, Tensor kv_scales, Tensor weights, "
                       "Tensor cu_seq_len_k_start, Tensor cu_seq_len_k_end, SymInt max_seqlen_k) -> Tensor")
        .Limits({heads, dim});
    Define<Paged>(library, kPaged,
                  "fp8_paged_mqa_logits_kernel(Tensor q, Tensor fused_kv_cache, Tensor weights, Tensor context_lens, "
                  "Tensor block_table, SymInt max_context_len) -> Tensor")
        .Limits({heads, dim, {"n", 0, kMqaTaskQueries}, {"n*H", 0, kMqaTaskHeads}});
}

}  // namespace mindspeed_ops::mqa_logits
