// What the binding tells InfLLM's kernels, and the functions that launch them.
#pragma once

#include "../../attention/plan.h"

namespace mindspeed_ops {

// The keys of a block.
constexpr uint32_t kSparseBlock = 64;
constexpr uint32_t kMaxChosenBlocks = 2048;
// Stage 1 keeps all the heads of a token in one task.
constexpr uint32_t kMaxScoredGroup = kMaxResident / 2;
constexpr uint32_t kMaxWindowsPerBlock = 64;
// Block numbers are sorted as floats, which must hold their halves too.
constexpr int64_t kMaxBlocks = int64_t{1} << 22;

// These are the blocks of keys that each token chose, and the tokens that chose each block.
struct BlockLists {
    // The caller's lists of `width` entries, with strides in entries.
    IndexTensor given;
    int64_t sequenceStride;
    int64_t headStride;
    uint32_t width;
    // The others are int32. `blocks` is [key head, token, pitch]: those that the token sees, once each and in order.
    // The rest of a row, which is never empty, holds -1 minus their count.
    uint32_t pitch;
    uint64_t blocks;
    // A count, and a begin and an end in `choosers`, for each block, key head and half of the tokens.
    uint64_t counts;
    uint64_t bounds;
    uint64_t choosers;
};

// Each compressed key stands for a window of tokens.
struct WindowLayout {
    // The tokens from one window to the next. Zero if every query sees every window.
    int64_t stride;
    // If present, a sequence that has as many windows here takes the finer stride.
    IndexTensor fineOffsets;
    int64_t fineStride;
    // If present, the sequences' keys. The queries then see what they would in a prefill of all those.
    IndexTensor keyOffsets;
    // The columns of the scores.
    int64_t width;
};

enum class ListsStage : uint32_t { kSortBlocks, kCountChoosers, kListChoosers };

struct ListsPlan {
    AttentionPlan attention;
    BlockLists lists;
    ListsStage stage;
};

struct SparseForwardPlan {
    ForwardPlan attention;
    BlockLists lists;
};

struct SparseBackwardPlan {
    BackwardPlan attention;
    BlockLists lists;
    // The pass for dk and dv keeps keys resident, and that for dq rows.
    bool keysResident;
};

enum class ScoresStage : uint32_t { kDenominators, kGroupScores };

struct ScoresPlan {
    ForwardPlan attention;
    WindowLayout windows;
    ScoresStage stage;
};

struct CompressPlan {
    // [tokens, channels] and [rows, channels].
    HeadTensor k;
    HeadTensor means;
    TokenLayout keys;
    IndexTensor meanOffsets;
    int64_t sequences;
    int64_t rows;
    int64_t channels;
    int64_t size;
    int64_t stride;
    float reciprocal;
};

// Pools the scores of windows to those of blocks, or selects the best blocks, or both.
struct SelectionPlan {
    // A row is a token, and the keys are the windows.
    AttentionShape shape;
    HeadTensor scores;
    int64_t width;
    // The blocks' scores, or with `topk` the chosen blocks' numbers as int32.
    HeadTensor result;
    int64_t blocks;
    // The keys before a sequence's first query come from the first of these that is present.
    IndexTensor cacheLengths;
    IndexTensor keyOffsets;
    int64_t cacheLength;
    // By keyOffsets, a shorter sequence chooses no block.
    int64_t leastKeys;
    int64_t blockSize;
    int64_t localBlocks;
    int64_t initBlocks;
    // It is zero if the scores are those of blocks already.
    uint32_t windowsPerBlock;
    uint32_t topk;
};

}  // namespace mindspeed_ops

extern "C" {
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_lists(const mindspeed_ops::ListsPlan* plan,
                                                                           uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_forward(
    const mindspeed_ops::SparseForwardPlan* plan, uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_backward(
    const mindspeed_ops::SparseBackwardPlan* plan, uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_scores(const mindspeed_ops::ScoresPlan* plan,
                                                                            uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_compress(const mindspeed_ops::CompressPlan* plan,
                                                                              uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_select(const mindspeed_ops::SelectionPlan* plan,
                                                                            uint32_t blocks, void* stream);
}
