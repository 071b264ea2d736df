// What the binding tells the attention kernels, and the functions that launch them.
//
// The G query heads of a key head are worked on together: row r of a sequence is head r % G of its token r / G.
#pragma once

#include "../common/cube/region.h"
#include "../common/layout.h"

namespace mindspeed_ops {

constexpr uint32_t kMaxHeadDim = 256;
constexpr uint32_t kMaxQueryHeads = 4096;
// A task's result fills L0C at most, and has at most this many rows.
constexpr uint32_t kAttentionSumFloats = 32768;
constexpr uint32_t kMaxResident = 256;
// One step takes an inner tile of at most this many keys or rows. A forward's long step has no mask, and halves the
// traffic in partial outputs.
constexpr uint32_t kMaxInnerTile = 1024;
constexpr uint32_t kLongStep = 2 * kMaxInnerTile;
constexpr uint32_t kMaxStepsInFlight = 3;
constexpr uint32_t kMaxSplits = 32;
// The backward has two blocks for each row: one filled with its lse, and one with its delta.
constexpr uint32_t kStatisticsFloats = 2 * kBlockFloats;
// A side of a window that has no end. Its product with a count of heads still fits 64 bits.
constexpr int64_t kUnbounded = int64_t{1} << 44;

// [outer, token, head, channel], with dense channels and strides in elements. `outer` is a sequence, a row of a cache
// or a page. Packed sequences have an outer stride of zero.
struct HeadTensor {
    uint64_t address;
    int64_t outerStride;
    int64_t tokenStride;
    int64_t headStride;
    FloatType type;
};

struct IndexTensor {
    uint64_t address;
    // This is the size of one entry, or zero if the tensor is absent.
    int64_t bytes;
};

// With offsets, the sequences are packed into `tokens`. Without, each has as many.
struct TokenLayout {
    IndexTensor offsets;
    int64_t tokens;
};

// Each of the tensors may be absent.
struct CacheLayout {
    // A sequence has the keys from its start up to its length plus `added`, in its row.
    IndexTensor starts;
    IndexTensor lengths;
    IndexTensor rows;
    // [sequences, pagesPerSequence].
    IndexTensor pages;
    int64_t added;
    // The rows or pages that there are.
    int64_t outers;
    int64_t pageTokens;
    int64_t pagesPerSequence;
    // The most keys that a sequence can have.
    int64_t capacity;
};

// A launch that serves only some sequences: those whose length, by these offsets, lies in this range.
struct LengthFilter {
    IndexTensor offsets;
    int64_t least;
    int64_t most;
};

struct AttentionShape {
    int64_t sequences;
    TokenLayout queries;
    TokenLayout keys;
    CacheLayout cache;
    LengthFilter filter;
    // Only the queries from the first of these tokens up to the second are worked on.
    int64_t firstToken;
    int64_t endToken;
    int64_t keyHeads;
    int64_t group;
    uint32_t keyDim;
    uint32_t valueDim;
    // The window, in keys on either side of a query's own.
    int64_t left;
    int64_t right;
};

// Every kernel on the attention body has this part in its plan.
struct AttentionPlan {
    AttentionShape shape;
    HeadTensor q;
    HeadTensor k;
    HeadTensor v;
    // [key head, sinksPitch] floats: the sinks of each group, repeated so that any rows find theirs side by side.
    uint64_t sinks;
    int64_t sinksPitch;
    // This counts the query tokens of all sequences.
    int64_t allQueries;
    Region scores;
    Region sums;
    float scale;
    float softcap;
    // A task's resident tile has this many rows or keys, and its inner loop this many splits.
    uint32_t resident;
    uint32_t splits;
    // So many tasks come first, and are not split.
    uint32_t wholeTasks;
    uint32_t stepsInFlight;
    // A step's inner tile has this length, unless the step is a long one.
    uint32_t step;
    bool hasLongSteps;
};

struct ForwardTensors {
    HeadTensor out;
    HeadTensor lse;
    // If present, it gets what rounding has taken from out.
    HeadTensor residual;
    // With several splits, each leaves its own out and lse in floats, these many elements after the one before.
    HeadTensor splitOut;
    HeadTensor splitLse;
    int64_t splitOutStride;
    int64_t splitLseStride;
};

struct ForwardPlan : AttentionPlan, ForwardTensors {};

enum class ForwardStage : uint32_t { kAttend, kAttendVllmPages, kCombineSplits };

struct ForwardLaunch {
    ForwardPlan attention;
    ForwardStage stage;
};

struct BackwardTensors {
    HeadTensor out;
    HeadTensor lse;
    HeadTensor dOut;
    // Either of these two may be absent.
    HeadTensor residual;
    HeadTensor dLse;
    HeadTensor dq;
    HeadTensor dk;
    HeadTensor dv;
    // Each row's term of its sink's gradient.
    HeadTensor dSinks;
    // For the backward in two passes, as [key head, token, group, kStatisticsFloats].
    uint64_t statistics;
};

struct BackwardPlan : AttentionPlan, BackwardTensors {};

// The backward in one pass works on square tiles of scores. A task has a few tiles of rows, and a step as many of keys.
constexpr uint32_t kTileSide = 128;
constexpr uint32_t kTileScores = kTileSide * kTileSide;
constexpr uint32_t kMaxTilesAcross = 4;
// L1 holds this many tiles of 16 bits. P and dS stream through the second count of them, or through more.
constexpr uint32_t kL1Tiles = 16;
constexpr uint32_t kLeastStreamedTiles = 3;

struct OnePassPlan {
    // The launch serves these key heads, and divides their work among so many blocks.
    int64_t firstHead;
    int64_t heads;
    int64_t blocks;
    // It serves a panel of each sequence's keys. Any but the first panel adds to dq.
    int64_t firstKey;
    int64_t panelKeys;
    // These are floats for dk and for dv, as [key head, allKeys, channel].
    uint64_t keySums[2];
    int64_t allKeys;
    // A block that starts in the middle of a sequence adds to [block - 1, panelKeys, channel] instead.
    uint64_t spareSums[2];
    // If the cube subtracts lse and delta, it gets them through this region, and hands over scores in 16 bits.
    Region statistics;
    bool subtractsOnCube;
};

enum class BackwardStage : uint32_t { kOnePass, kSumKeys, kStatistics, kQueryGradient, kKeyGradient };

struct BackwardLaunch {
    BackwardPlan attention;
    OnePassPlan onePass;
    BackwardStage stage;
};

// This rotates q, and writes new keys and values into their caches.
struct AppendPlan {
    AttentionShape shape;
    HeadTensor q;
    HeadTensor rotatedQ;
    HeadTensor k;
    HeadTensor v;
    HeadTensor keyCache;
    HeadTensor valueCache;
    // [positions, pairs]. With no pairs, nothing rotates.
    uint64_t cos;
    uint64_t sin;
    int64_t positions;
    uint32_t pairs;
    FloatType tableType;
    bool interleaved;
    // Whether each query has a position of its own, or all have the first new key's.
    bool queriesAdvance;
};

}  // namespace mindspeed_ops

extern "C" {
__attribute__((visibility("default"))) void mindspeed_catlass_attention_forward(
    const mindspeed_ops::ForwardLaunch* plan, uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_attention_backward(
    const mindspeed_ops::BackwardLaunch* plan, uint32_t blocks, void* stream);
__attribute__((visibility("default"))) void mindspeed_catlass_attention_append(const mindspeed_ops::AppendPlan* plan,
                                                                               uint32_t blocks, void* stream);
}
