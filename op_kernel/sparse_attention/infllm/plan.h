// What the binding tells InfLLM's kernels beyond an AttentionPlan, and the functions that launch them.
#pragma once

#include "../../attention/plan.h"

namespace mindspeed_ops {

// The keys of a block.
constexpr uint32_t kSparseBlock = 64;
constexpr uint32_t kMaxChosenBlocks = 2048;
// Stage 1 keeps all the heads of a token in one task.
constexpr uint32_t kMaxScoredGroup = kMaxOwned / 2;
constexpr uint32_t kMaxWindowsPerBlock = 64;
// Block numbers are sorted as floats, which must hold their halves too.
constexpr int64_t kMaxBlocks = int64_t{1} << 22;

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
    // Zero if the scores are those of blocks already.
    uint32_t windowsPerBlock;
    uint32_t topk;
};

}  // namespace mindspeed_ops

extern "C" {
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_attention(const mindspeed_ops::AttentionPlan* plan,
                                                                               uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_scores(const mindspeed_ops::AttentionPlan* plan,
                                                                            uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_compress(const mindspeed_ops::CompressPlan* plan,
                                                                              uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_infllm_select(const mindspeed_ops::SelectionPlan* plan,
                                                                            uint32_t blocks, void* stream);
}
