#include "aclnn_mindspeed_slot_sort.h"
#include "aclnn_mindspeed_token_permute.h"
#include "aclnn_mindspeed_token_unpermute.h"
#include "aclnn_mindspeed_token_unpermute_grad.h"
#include "op_host/moe/slot_chunks.h"
#include "operator.h"

namespace mindspeed_ops::permute {

constexpr const char* kPermute = "npu_moe_token_permute";
constexpr const char* kUnpermute = "npu_moe_token_unpermute";

// The rows of each pass of a radix sort, which permutes the ids themselves. Its launches end at once, and write
// nothing, unless some chunk has `unbinned` ids.
Tensor SortByDigits(const Tensor& given, const Tensor& chunksLike, const Tensor& unbinned) {
    const int64_t slots = given.numel(), anyExperts = -1;
    const Tensor rows = Output(given, {kDigits, slots, 1}, at::kInt), sources = Output(given, {slots, 1}, at::kInt);
    const Tensor chunks = OutputLike(chunksLike), unused = OutputLike(unbinned);
    const Tensor noCounts = Output(given, {}, at::kInt, false);
    const OptionalTensor gate = unbinned, none;
    Tensor ids = given.view({slots, 1});
    for (int64_t digit = 0; digit < kDigits; ++digit) {
        const Tensor sorted = OutputLike(ids);
        MINDSPEED_LAUNCH(aclnnMindspeedSlotSort, ids, gate, chunks.size(0), anyExperts, digit, chunks, unused);
        MINDSPEED_LAUNCH(aclnnMindspeedTokenPermute, ids.view(at::kFloat), chunks, gate, none, int64_t{1}, slots,
                         anyExperts, sorted.view(at::kFloat), rows[digit], sources, noCounts);
        ids = sorted;
    }
    return rows;
}

// With `givenExperts`, an id from that on has no expert, and the others are counted.
std::tuple<Tensor, Tensor, Tensor, Tensor> Permute(const Tensor& tokens, const Tensor& indices, c10::SymInt keptRows,
                                                   std::optional<c10::SymInt> givenExperts) {
    const c10::SymInt slots = indices.sym_numel(), counted = givenExperts.value_or(0);
    TORCH_CHECK_VALUE((keptRows.sym_ge(0) & keptRows.sym_le(slots)).expect_true(__FILE__, __LINE__), kPermute,
                      ": kept_rows must be from 0 to the ", slots, " slots, got ", keptRows);
    TORCH_CHECK_VALUE(counted >= 0, "moe_permute: num_experts must be zero or more, got ", counted);
    const Tensor permuted = Output(tokens, {keptRows, tokens.sym_size(1)}, tokens.scalar_type());
    const Tensor rows = Output(tokens, indices.sym_sizes(), at::kInt), sources = OutputLike(rows);
    const Tensor counts = Output(tokens, {counted}, at::kInt);
    if (tokens.is_meta()) return {permuted, rows, sources, counts};

    if (!givenExperts) {
        for (const int64_t id : EntriesOf(indices))
            TORCH_CHECK_VALUE(id < kNoExpert, kPermute, ": indices must be below ", kNoExpert, ", got ", id);
    }
    const int64_t experts = givenExperts ? counts.size(0) : -1;
    const int64_t cores = device::CoresOfStream(tokens.device().index()).vector;
    const int64_t chunkCount = CountChunks(rows.numel(), tokens.size(1), cores);
    const Tensor chunks =
        Output(tokens, {chunkCount, LayOutChunks(rows.numel(), chunkCount, experts).width}, at::kFloat);
    const Tensor ids = Dense(indices), unbinned = Output(tokens, {chunkCount}, at::kFloat);
    const OptionalTensor none;
    MINDSPEED_LAUNCH(aclnnMindspeedSlotSort, ids, none, chunkCount, experts, int64_t{kWholeKey}, chunks, unbinned);
    // Up to here a search of all the other chunks costs less than the passes, whose launches every call would pay for.
    constexpr int64_t kMostSearchedPerCore = 3;
    const bool isRadix = !givenExperts && chunkCount > kMostSearchedPerCore * cores;
    MINDSPEED_LAUNCH(aclnnMindspeedTokenPermute, Dense(tokens), chunks, none,
                     isRadix ? OptionalTensor(SortByDigits(ids, chunks, unbinned)) : none, indices.size(1),
                     permuted.size(0), experts, permuted, rows, sources, counts);
    return {permuted, rows, sources, counts};
}

Tensor SumRows(const Tensor& permuted, const Tensor& rows, const OptionalTensor& probs) {
    const Tensor y = Output(permuted, {rows.sym_size(0), permuted.sym_size(1)}, permuted.scalar_type());
    if (!y.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedTokenUnpermute, Dense(permuted), Dense(rows), Dense(probs), y);
    return y;
}

Tensor PermuteGradient(const Tensor& dpermuted, const Tensor& sources) {
    return SumRows(dpermuted, sources, std::nullopt);
}

// A row that was dropped lies below the count of slots. With `distinct`, every row of the gradient gets one writer.
void CheckRows(const Tensor& rows, int64_t rowCount, bool distinct) {
    if (!rows.is_cpu()) return;
    const int64_t end = std::max(rowCount, rows.numel());
    std::vector<bool> seen(distinct ? end : 0);
    for (const int64_t row : EntriesOf(rows)) {
        TORCH_CHECK_VALUE(row >= 0 && row < end, kUnpermute, ": sorted_indices must be rows below ", end, ", got ",
                          row);
        if (!distinct) continue;
        TORCH_CHECK_VALUE(!seen[row], kUnpermute, ": for a gradient, sorted_indices must be distinct, got ", row,
                          " twice");
        seen[row] = true;
    }
}

Tensor Unpermute(const Tensor& permuted, const Tensor& rows, const OptionalTensor& probs) {
    if (!permuted.is_meta()) CheckRows(rows, permuted.size(0), false);
    return SumRows(permuted, rows, probs);
}

// The gradient of probs is wanted if `permuted` is given.
std::tuple<Tensor, Tensor> UnpermuteGradients(const Tensor& dy, const Tensor& rows, const OptionalTensor& probs,
                                              const OptionalTensor& permuted, c10::SymInt rowCount) {
    TORCH_CHECK_VALUE(!permuted || (probs && permuted->sym_size(0).sym_eq(rowCount).expect_true(__FILE__, __LINE__)),
                      "moe_unpermute_backward: permuted_tokens must come with probs, and have row_count rows");
    const Tensor dpermuted = Output(dy, {rowCount, dy.sym_size(1)}, dy.scalar_type());
    const Tensor dprobs = OutputLike(probs.value_or(dy), permuted.has_value());
    if (dy.is_meta()) return {dpermuted, dprobs};
    CheckRows(rows, dpermuted.size(0), true);
    // Only then has some row no slot.
    if (dpermuted.size(0) > rows.numel()) dpermuted.zero_();
    MINDSPEED_LAUNCH(aclnnMindspeedTokenUnpermuteGrad, Dense(dy), Dense(rows), Dense(probs), Dense(permuted),
                     dpermuted.size(0), dpermuted, dprobs);
    return {dpermuted, dprobs};
}

void RecordPermute(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"sources"});
}

void DifferentiatePermute(Backward& call) {
    call.Give({"tokens"}, call.Run("moe_permute_backward", {{"dpermuted", call.Upstream(0)}}));
}

// Only the gradient of probs reads the permuted rows. Without it, an empty matrix keeps their count.
void RecordUnpermute(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"sorted_indices", "probs"});
    const Tensor& permuted = call["permuted_tokens"].toTensor();
    call.Keep("permuted_tokens",
              call.RequiresGrad("probs") ? permuted : permuted.new_empty_symint({permuted.sym_size(0), 0}));
}

void DifferentiateUnpermute(Backward& call) {
    const c10::IValue permuted = call["permuted_tokens"];
    call.Give({"permuted_tokens", "probs"},
              call.Run("moe_unpermute_backward", {{"dy", call.Upstream(0)},
                                                  {"permuted_tokens", call.Needs("probs") ? permuted : c10::IValue()},
                                                  {"row_count", permuted.toTensor().sym_size(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const Limit columns{"H", 0, kMaxMatrixCols};
    Define<Permute>(library, kPermute,
                    "moe_permute_forward(Tensor tokens, Tensor indices, SymInt kept_rows, SymInt? num_experts) -> "
                    "(Tensor permuted, Tensor sorted_indices, Tensor sources, Tensor counts)")
        .Limits({columns, {"T*K", 0, kMaxSlots}, {"num_experts", 0, kMaxCountedExperts}})
        .Differentiated({RecordPermute, DifferentiatePermute});
    DefineBackward<PermuteGradient>(library, "moe_permute_backward(Tensor dpermuted, Tensor sources) -> Tensor");
    Define<Unpermute>(library, kUnpermute,
                      "moe_unpermute_forward(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs) -> Tensor")
        .Limits({columns})
        .Differentiated({RecordUnpermute, DifferentiateUnpermute});
    DefineBackward<UnpermuteGradients>(library,
                                       "moe_unpermute_backward(Tensor dy, Tensor sorted_indices, Tensor? probs, "
                                       "Tensor? permuted_tokens, SymInt row_count) -> (Tensor, Tensor)");
}

}  // namespace mindspeed_ops::permute
