// How InfLLM chooses its blocks: compressed keys, their scores, pooling and selection.
#include "attention/attention.h"
#include "op_kernel/sparse_attention/infllm/plan.h"

namespace mindspeed_ops::attention {
namespace {

constexpr const char* kCompress = "compress_k";
constexpr const char* kStage1 = "infllmv2_attn_stage1";
constexpr const char* kPooling = "max_pooling_1d_varlen";
constexpr const char* kSelect = "infllmv2_select_blocks";
constexpr const char* kLayer = "infllmv2_attention";
// The coarse windows lie this many fine strides apart.
constexpr int64_t kCoarseness = 4;

void CheckWithin(const char* op, const char* name, const c10::SymInt& value, int64_t least, int64_t most) {
    TORCH_CHECK_VALUE((value.sym_ge(least) & value.sym_le(most)).expect_true(__FILE__, __LINE__), op,
                      ": the kernel takes ", name, " from ", least, " to ", most, ", got ", value);
}

void CheckLongest(const char* op, const char* bound, const char* name, const Tensor& given, int64_t most) {
    const std::vector<int64_t> offsets = EntriesOf(given);
    for (size_t i = 1; i < offsets.size(); ++i) {
        TORCH_CHECK_VALUE(offsets[i] - offsets[i - 1] <= most, op, ": ", bound, " must cover each sequence of ", name,
                          ", got ", most, " for one of ", offsets[i] - offsets[i - 1]);
    }
}

// [key head, token, column], whose first token is `firstToken` of all.
HeadTensor RowsOf(uint64_t address, const Tensor& tensor, FloatType type, int64_t firstToken = 0) {
    const int64_t width = tensor.size(2);
    return {address - firstToken * width * tensor.element_size(), 0, width, tensor.size(1) * width, type};
}

Outputs Compress(const Tensor& k, const Tensor& offsets, int64_t size, int64_t stride) {
    CheckWithin(kCompress, "kernel_stride", stride, 1, size);
    const Tensor means = Output(k, {k.sym_size(0) / stride, k.sym_size(1), k.sym_size(2)}, k.scalar_type());
    const Tensor meanOffsets = OutputLike(offsets);
    if (k.is_meta()) return {means, meanOffsets};
    CheckOffsets(kCompress, "cu_seqlens", offsets, k.size(0));
    const int64_t channels = k.size(1) * k.size(2);
    CheckWithin(kCompress, "Hk * D", channels, 0, kMaxMatrixCols);
    HeadCall call(kCompress, k);
    const FloatType type = call.TypeOf("k", k);
    const CompressPlan plan{{call.Reads("k", Dense(k)), 0, channels, 0, type},
                            {call.Writes("the means", means), 0, channels, 0, type},
                            {call.ReadsIndices("cu_seqlens", offsets), k.size(0)},
                            {call.Writes("their offsets", meanOffsets), meanOffsets.element_size()},
                            offsets.size(0) - 1,
                            means.size(0),
                            channels,
                            size,
                            stride,
                            static_cast<float>(1.0 / size)};
    call.Launch(MINDSPEED_CATLASS(infllm_compress), plan, call.Blocks(plan.rows));
    return {means, meanOffsets};
}

// Stage 1, for any range of the tokens.
class WindowScores {
public:
    // Each has its compressed keys for both k and v. With a stride of zero, every query sees every window.
    // Inputs that are served by their keys' lengths also see the windows as in a prefill of all those keys.
    WindowScores(const char* op, const Inputs& fine, const Inputs& coarse, int64_t stride)
        : op_(op), fine_(fine), coarse_(coarse), stride_(stride) {
        CheckWithin(op, "kernel_stride", stride, 0, kSparseBlock);
        if (fine.q.is_cpu()) CheckOffsets(op, "cu_seqlens_v", *coarse.keyOffsets, coarse.k.size(0));
        Check(op, fine);
        CheckWithin(op, "Hq / Hk", fine.q.sym_size(1) / fine.k.sym_size(1), 1, kMaxScoredGroup);
    }

    void FindDenominators() {
        AttentionForward attention(op_, coarse_);
        lse_ = attention.Scratch({fine_.q.size(0), fine_.q.size(1), 1}, at::kFloat);
        attention.tensors.lse = attention.call.WritesHeads("lse", lse_);
        const WindowLayout windows{kCoarseness * stride_, attention.call.ReadsIndices("cu_seqlens_k", fine_.keyOffsets),
                                   stride_, attention.plan.shape.filter.offsets, kUnbounded};
        attention.RunTileLoop(TileLoop::kForward,
                              attention.LaunchOf(MINDSPEED_CATLASS(infllm_scores), windows, ScoresStage::kDenominators),
                              TilingOf(attention, windows, fine_.q.size(0)));
    }

    void Score(const Tensor& scores, int64_t firstToken) const {
        AttentionForward attention(op_, fine_);
        AttentionPlan& plan = attention.plan;
        plan.shape.firstToken = firstToken;
        plan.shape.endToken = firstToken + scores.size(1);
        attention.tensors.lse = attention.call.ReadsHeads("lse", lse_);
        attention.tensors.out = RowsOf(attention.call.Writes("the scores", scores), scores, plan.q.type, firstToken);
        const WindowLayout windows{stride_, {}, 0, plan.shape.filter.offsets, scores.size(2)};
        attention.RunTileLoop(TileLoop::kShortForward,
                              attention.LaunchOf(MINDSPEED_CATLASS(infllm_scores), windows, ScoresStage::kGroupScores),
                              attention.Split(TilingOf(attention, windows, scores.size(1))));
    }

private:
    // A task has whole tokens.
    static Tiling TilingOf(const Attention& attention, const WindowLayout& windows, int64_t tokens) {
        const AttentionShape& shape = attention.plan.shape;
        const int64_t each = std::clamp<int64_t>(tokens, 1, attention.MostResident() / shape.group);
        const int64_t tiles = std::max(CeilDiv(tokens, each), std::min(tokens, shape.sequences));
        return {each * shape.group, std::min(attention.MostKeys(), windows.width), shape.keyHeads * tiles};
    }

    const char* op_;
    Inputs fine_;
    Inputs coarse_;
    int64_t stride_;
    Tensor lse_;
};

struct Pooling {
    int64_t localBlocks;
    int64_t initBlocks;
    int64_t stride;
};

// A launch of the kernel that pools, selects, or both. See SelectionPlan.
struct Selection {
    const char* op;
    int64_t tokens;
    OptionalTensor queryOffsets;
    OptionalTensor windowOffsets;
    OptionalTensor cacheLengths;
    OptionalTensor keyOffsets;
    int64_t cacheLength;
    int64_t blocks;
    int64_t blockSize;
    std::optional<Pooling> pooling;
    int64_t leastKeys = 0;

    void Check() const {
        CheckWithin(op, "block_size", blockSize, 1, kUnbounded);
        CheckWithin(op, "a count of blocks", blocks, 0, kMaxBlocks);
        CheckWithin(op, "cache_len", cacheLength, 0, kUnbounded);
        if (pooling) {
            CheckWithin(op, "stride", pooling->stride, CeilDiv(blockSize, kMaxWindowsPerBlock), blockSize);
            CheckWithin(op, "local_blocks", pooling->localBlocks, 0, INT64_MAX);
            CheckWithin(op, "init_blocks", pooling->initBlocks, 0, INT64_MAX);
        }
        if (queryOffsets) CheckOffsets(op, "cu_seqlens_q", *queryOffsets, tokens);
        if (windowOffsets) CheckOffsets(op, "cu_seqlens_k", *windowOffsets, std::nullopt);
        for (const int64_t length : cacheLengths ? EntriesOf(*cacheLengths) : std::vector<int64_t>())
            TORCH_CHECK_VALUE(length >= 0, op, ": cache_lens must be zero or more, got ", length);
    }

    // On the CPU, this checks that no token's own block or window lies past the last column.
    void CheckWidths(const char* name, int64_t windows) const {
        if (windowOffsets) CheckLongest(op, "the width of input", "cu_seqlens_k", *windowOffsets, windows);
        if (!queryOffsets) return;
        const std::vector<int64_t> offsets = EntriesOf(*queryOffsets);
        const std::vector<int64_t> cached = cacheLengths ? EntriesOf(*cacheLengths) : std::vector<int64_t>();
        for (size_t i = 0; i < cached.size(); ++i) {
            const int64_t queries = offsets[i + 1] - offsets[i];
            TORCH_CHECK_VALUE(queries == 0 || cached[i] + queries <= blocks * blockSize, op, ": ", name,
                              " must cover each sequence with its cache, got ", blocks, " blocks for ",
                              cached[i] + queries, " tokens");
        }
    }

    void Run(const Tensor& result, const Tensor& scores, int64_t firstToken = 0) const {
        if (result.numel() == 0) return;
        HeadCall call(op, scores);
        const FloatType type = call.TypeOf("the scores", scores);
        const bool selects = !result.is_floating_point();
        SelectionPlan plan{};
        AttentionShape& shape = plan.shape;
        shape.sequences = queryOffsets ? queryOffsets->size(0) - 1 : 1;
        shape.queries = {call.ReadsIndices("cu_seqlens_q", queryOffsets), tokens};
        shape.keys = {call.ReadsIndices("cu_seqlens_k", windowOffsets), kUnbounded};
        shape.firstToken = firstToken;
        shape.endToken = firstToken + scores.size(1);
        shape.keyHeads = scores.size(0);
        shape.group = 1;
        plan.scores = RowsOf(call.Reads("the scores", Dense(scores)), scores, type, firstToken);
        plan.width = scores.size(2);
        plan.result = RowsOf(call.Writes("the result", result), result, selects ? kFloat32 : type);
        if (firstToken > 0) call.KeepWritten(0);
        plan.blocks = blocks;
        plan.cacheLengths = call.ReadsIndices("cache_lens", cacheLengths);
        plan.keyOffsets = call.ReadsIndices("the keys' offsets", keyOffsets);
        plan.cacheLength = cacheLength;
        plan.leastKeys = leastKeys;
        plan.blockSize = blockSize;
        plan.topk = selects ? result.size(2) : 0;
        if (pooling) {
            plan.localBlocks = std::min(pooling->localBlocks, kUnbounded);
            plan.initBlocks = pooling->initBlocks;
            plan.windowsPerBlock = blockSize / pooling->stride;
        }
        call.Launch(MINDSPEED_CATLASS(infllm_select), plan, call.Blocks(scores.size(0) * scores.size(1)));
    }
};

Tensor Stage1(const Tensor& q, const Tensor& k1, const Tensor& k2, const Tensor& queryOffsets, const Tensor& offsets1,
              const Tensor& offsets2, c10::SymInt width, double scale, int64_t stride) {
    WindowScores windows(kStage1, {q, k1, k1, {}, {scale}, queryOffsets, offsets1},
                         {q, k2, k2, {}, {scale}, queryOffsets, offsets2}, stride);
    const Tensor scores = Output(q, {k1.sym_size(1), q.sym_size(0), width}, q.scalar_type());
    if (q.is_meta()) return scores;
    CheckLongest(kStage1, "max_seqlen_k", "cu_seqlens_k", offsets1, scores.size(2));
    windows.FindDenominators();
    windows.Score(scores, 0);
    return scores;
}

Tensor Pool(const Tensor& scores, const OptionalTensor& queryOffsets, const OptionalTensor& windowOffsets,
            const OptionalTensor& cacheLengths, c10::SymInt cacheLength, c10::SymInt blocks, int64_t localBlocks,
            int64_t initBlocks, int64_t blockSize, int64_t stride) {
    TORCH_CHECK_VALUE(queryOffsets || !(windowOffsets || cacheLengths), kPooling,
                      ": cu_seqlens_k and cache_lens need cu_seqlens_q");
    const Tensor pooled = Output(scores, {scores.sym_size(0), scores.sym_size(1), blocks}, scores.scalar_type());
    if (scores.is_meta()) return pooled;
    const Selection selection{
        kPooling, scores.size(1),           queryOffsets,   windowOffsets, cacheLengths,
        {},       cacheLength.expect_int(), pooled.size(2), blockSize,     Pooling{localBlocks, initBlocks, stride}};
    selection.Check();
    selection.CheckWidths("max_seqlen_q or max_context_len", scores.size(2));
    selection.Run(pooled, scores);
    return pooled;
}

Tensor ChosenFor(const char* op, const Tensor& like, const c10::SymInt& heads, const c10::SymInt& tokens,
                 const c10::SymInt& topk) {
    CheckWithin(op, "topk", topk, 0, kMaxChosenBlocks);
    return Output(like, {heads, tokens, topk}, at::kInt);
}

Tensor Select(const Tensor& scores, const Tensor& queryOffsets, const Tensor& cacheLengths, c10::SymInt topk,
              int64_t blockSize) {
    const Tensor chosen = ChosenFor(kSelect, scores, scores.sym_size(0), scores.sym_size(1), topk);
    if (scores.is_meta()) return chosen;
    const Selection selection{kSelect, scores.size(1), queryOffsets, {}, cacheLengths, {},
                              0,       scores.size(2), blockSize,    {}};
    selection.Check();
    selection.CheckWidths("block_score", 0);
    selection.Run(chosen, scores);
    return chosen;
}

// Stage 1, pooling and selection, for so few tokens at a time that their scores stay in the L2 cache. Only that count
// rests on `longest`, which no NPU could check without a wait: a row has capacity for the windows of all the keys.
Tensor Choose(const Tensor& q, const Tensor& k1, const Tensor& k2, const Tensor& queryOffsets, const Tensor& keyOffsets,
              const Tensor& offsets1, const Tensor& offsets2, c10::SymInt longest, c10::SymInt topk, double scale,
              int64_t denseLength, int64_t localBlocks, int64_t initBlocks, int64_t stride) {
    constexpr int64_t kScoresAtOnce = 16 << 20, kMostTokens = 1536;
    const Lengths sparse{keyOffsets, denseLength};
    WindowScores windows(kLayer, {q, k1, k1, {}, {scale}, queryOffsets, offsets1, {}, sparse},
                         {q, k2, k2, {}, {scale}, queryOffsets, offsets2, {}, sparse}, stride);
    const Tensor chosen = ChosenFor(kLayer, q, k1.sym_size(1), q.sym_size(0), topk);
    if (q.is_meta()) return chosen;
    const int64_t heads = k1.size(1), tokens = q.size(0);
    const Selection selection{kLayer,
                              tokens,
                              queryOffsets,
                              offsets1,
                              {},
                              keyOffsets,
                              0,
                              CeilDiv((k1.size(0) + 1) * stride, kSparseBlock),
                              kSparseBlock,
                              Pooling{localBlocks, initBlocks, stride},
                              denseLength};
    selection.Check();
    windows.FindDenominators();
    // Rows start on whole sectors of the cache.
    const auto widthOf = [](int64_t count) { return (count / kRepeatFloats + 1) * kRepeatFloats; };
    const int64_t used = widthOf(std::clamp<int64_t>(longest.expect_int() / stride, 0, k1.size(0)));
    const int64_t atOnce = std::clamp<int64_t>(kScoresAtOnce / (heads * used), 1, kMostTokens);
    for (int64_t first = 0; first < tokens; first += atOnce) {
        const Tensor scores =
            Output(q, {heads, std::min(atOnce, tokens - first), widthOf(k1.size(0))}, q.scalar_type());
        windows.Score(scores, first);
        selection.Run(chosen, scores, first);
    }
    return chosen;
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const std::vector<Limit> headLimits{{"D", 1, kMaxHeadDim}, {"Hq", 1, kMaxQueryHeads}};
    Define<Compress>(
        library, kCompress,
        "compress_k_kernel(Tensor k, Tensor cu_seqlens, int kernel_size, int kernel_stride) -> (Tensor, Tensor)");
    Define<Stage1>(library, kStage1,
                   "infllm_scores(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor "
                   "cu_seqlens_v, SymInt width, float scale, int stride) -> Tensor")
        .Limits(headLimits);
    Define<Pool>(library, kPooling,
                 "infllm_pool(Tensor input, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cache_lens, SymInt "
                 "cache_len, SymInt blocks, int local_blocks, int init_blocks, int block_size, int stride) -> Tensor");
    Define<Select>(library, kSelect,
                   "infllm_select(Tensor block_score, Tensor cu_seqlens_q, Tensor cache_lens, SymInt topk, int "
                   "block_size) -> Tensor");
    Define<Choose>(library, kLayer,
                   "infllm_choose(Tensor q, Tensor k1, Tensor k2, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor "
                   "cu_seqlens_k1, Tensor cu_seqlens_k2, SymInt max_seqlen_k, SymInt topk, float scale, int dense_len, "
                   "int local_blocks, int init_blocks, int stride) -> Tensor");
}

}  // namespace
}  // namespace mindspeed_ops::attention
