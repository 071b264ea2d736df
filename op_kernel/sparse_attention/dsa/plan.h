// What the binding tells the kernels of DeepSeek's sparse attention (DSA), and the functions that launch them.
#pragma once

#include "../../common/cube/region.h"
#include "../../common/layout.h"

namespace mindspeed_ops::dsa {

// A query's heads are the rows of one product.
constexpr uint32_t kMaxHeads = 128;
constexpr uint32_t kMaxLatentDim = 576;
constexpr uint32_t kMaxIndexerDim = 128;
constexpr uint32_t kMaxListLength = 4096;
// The vector cores compare indices as floats.
constexpr int64_t kMaxKeys = int64_t{1} << 24;

// A step takes up to this many slots of one list, in whole repeats. DeepSeek-V4's lists fit one.
constexpr uint32_t kMaxStepRows = 640;
// A step's rows are gathered, scored and summed in three successive turns.
constexpr uint32_t kRowSlots = 3;
// A vector core gathers this much at a time.
constexpr uint32_t kGatherBytes = 28 * 1024;

// Each query lists rows of the keys. An index outside them is padding.
struct KeyLists {
    // [queries, length], of int32 or int64.
    uint64_t indices;
    int64_t indexBytes;
    // int32 [queries, 2]: where each list's last key ends, and how many keys it has.
    uint64_t extents;
    // A padded slot is gathered from these kGatherBytes of zeros.
    uint64_t zeros;
    int32_t keys;
    uint32_t length;
    // A launch serves these queries.
    int64_t firstQuery;
    int64_t endQuery;
};

enum class ListStage : uint32_t { kMeasure, kScatter };

struct ListPlan {
    ListStage stage;
    KeyLists lists;
    // A row of gradients for each slot of this launch's queries, with `dim` rounded up to a pitch.
    uint64_t slotGradients;
    // [keys, dim]: the sums in float, and the same in `type`.
    uint64_t sums;
    uint64_t gradient;
    uint32_t dim;
    FloatType type;
    // The first launch of a backward clears the sums, and its last rounds them.
    bool clears;
    bool rounds;
};

// What attention and the indexer's loss share: q [queries, heads, dim] against the listed rows of kv [keys, dim].
struct GatherPlan {
    KeyLists lists;
    uint64_t q;
    uint64_t kv;
    // [queries, heads, valueDim], only in attention's backward.
    uint64_t dout;
    uint64_t dq;
    uint64_t slotGradients;
    uint32_t heads;
    uint32_t dim;
    uint32_t valueDim;
    uint32_t stepRows;
    FloatType type;
    bool backward;
    // For each step: its rows, its scores S (then dP) in float, and its P or dS (then P) in `type`.
    Region rows;
    Region scores;
    Region weights;
    // In float: each step's part of the output, or each query's dq.
    Region sums;
};

struct MlaPlan {
    GatherPlan gather;
    uint64_t sinks;
    uint64_t out;
    // What rounding took from out. Zero if it is not kept.
    uint64_t residual;
    uint64_t lse;
    uint64_t probs;
    // float [queries, heads]: each query's term of the sinks' gradient.
    uint64_t sinkTerms;
    FloatType sinkType;
    float scale;
};

struct IndexerLossPlan {
    GatherPlan gather;
    uint64_t headWeights;
    uint64_t headWeightGradients;
    uint64_t target;
    // float [queries, length]. The forward writes the scores there, and then softmax(scores) - target over them.
    uint64_t listScores;
    // One float for each vector core.
    uint64_t partialLosses;
    uint64_t dloss;
    FloatType headWeightType;
    FloatType targetType;
    float overQueries;
    // The forward's second launch sets this.
    bool compares;
};

// The indexer scores a step's keys for two queries at once, in tiles of this many.
constexpr uint32_t kIndexerTileKeys = 128;
constexpr uint32_t kIndexerStepKeys = 2 * kIndexerTileKeys;
// The cube runs this many steps ahead while a vector core sorts.
constexpr uint32_t kIndexerSlots = 6;

struct IndexerPlan {
    uint64_t q;
    uint64_t k;
    uint64_t headWeights;
    uint64_t starts;
    uint64_t ends;
    uint64_t indices;
    uint64_t scores;
    int64_t startBytes;
    int64_t endBytes;
    int64_t queries;
    int64_t keys;
    uint32_t heads;
    uint32_t dim;
    uint32_t topk;
    FloatType type;
    FloatType headWeightType;
    Region headScores;
};

// A core keeps the bias of its channels, and that bias's gradient, in this many floats each.
constexpr uint32_t kBiasFloats = 8192;
constexpr int64_t kMaxCompressionRatio = kBiasFloats / kPitchMultiple / 2;

struct TypedAddress {
    uint64_t address;
    FloatType type;
};

struct CompressionPlan {
    // [tokens, channels], but for the bias's [ratio, channels].
    TypedAddress kv;
    TypedAddress gate;
    TypedAddress bias;
    // [tokens / ratio, width]. The backward reads the gradient here.
    TypedAddress out;
    uint64_t dkv;
    uint64_t dgate;
    // float [rowSlices, ratio, channels].
    uint64_t biasPartials;
    uint64_t tokenOffsets;
    uint64_t rowOffsets;
    int64_t offsetBytes;
    int64_t sequences;
    int64_t tokens;
    int64_t channels;
    int64_t width;
    int64_t ratio;
    // A task is one of these slices of out's rows, by a strip of this many columns.
    int64_t rowSlices;
    uint32_t stripCols;
    bool overlap;
    bool backward;
};

}  // namespace mindspeed_ops::dsa

#pragma GCC visibility push(default)
extern "C" {
void mindspeed_catlass_key_lists(const mindspeed_ops::dsa::ListPlan* plan, uint32_t blocks, void* stream);
void mindspeed_catlass_sparse_mla(const mindspeed_ops::dsa::MlaPlan* plan, uint32_t blocks, void* stream);
void mindspeed_catlass_indexer_loss(const mindspeed_ops::dsa::IndexerLossPlan* plan, uint32_t blocks, void* stream);
void mindspeed_catlass_lightning_indexer(const mindspeed_ops::dsa::IndexerPlan* plan, uint32_t blocks, void* stream);
void mindspeed_catlass_compress_kv(const mindspeed_ops::dsa::CompressionPlan* plan, uint32_t blocks, void* stream);
}
#pragma GCC visibility pop
