#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// Values for each row move to and from global memory this many rows at a time. No tile is taller.
constexpr uint32_t kBatchRows = 128;
// LossBatch allocates this many floats.
constexpr uint32_t kLossBatchFloats = 6 * kBatchRows;
// The forward takes a longer row than this by itself, in strips of this many bytes.
constexpr int64_t kMaxShortRow = 8192;
constexpr uint32_t kStripBytes = 32 * 1024;
// What ReduceRows needs for a short row, beyond a repeat for each row.
constexpr uint32_t kHalfRowFloats = kMaxShortRow / 2 + 2 * kRepeatFloats;

// StripReducer has a tree of this many floats.
constexpr uint32_t kReducerFloats = 2048 + 256 + 64;
// A token has at most this many labels.
constexpr int64_t kMaxLabels = 256;
// A class travels among the statistics as a float.
constexpr int64_t kMaxClasses = 1 << 24;

// What one share of the vocabulary knows of a row. With y = z - max, the sums are over that share's classes. The
// logits of the row's labels follow, from kPicked on.
enum Moment : uint32_t {
    kShareMax,
    // The lowest class at the maximum.
    kShareTop,
    // The sums of exp(y) and of exp(2y) leave that class out, since its 1 would swallow a confident row's others.
    kShareRest,
    kShareSquares,
    // The sums of y * exp(y), and of z.
    kShareWeighted,
    kShareTotal,
    kPicked = 8,
};

// What is known of a row's softmax p over the whole vocabulary.
enum Statistic : uint32_t {
    kRowMax,
    kRowTop,
    kRowRest,
    // ln(1 + rest), so that ln(p) = (z - max) - logSum.
    kRowLogSum,
    // The sum of p * (z - max).
    kRowExpected,
    kRowEntropy,
    kRowMean,
    kRowLogSquares,
    kStatistics,
};

// The divergence of a row, and the student's KL from the teacher or from the mixture, which the gradient needs.
enum DivergenceSum : uint32_t { kDivergence, kStudentKl, kDivergenceSums };

// The softmax is that of z = softcap * tanh(scale * (x + bias) / softcap). A softcap of zero stands for none.
struct LogitsForm {
    FloatType type;
    FloatType biasType;
    float scale;
    float softcap;
};

// The logits' gradient lies in `count` slabs of `classes` each, and the last also has the classes that are left over.
struct Slabs {
    int64_t count;
    int64_t classes;
    int64_t pitch;
};

// The rows of logits that a launch works on, their labels, and where their gradient goes.
struct RowsTiling {
    int64_t rows;
    // The logits have `classes` of a vocabulary of `allClasses`, from `firstClass` on.
    int64_t classes;
    int64_t firstClass;
    int64_t allClasses;
    // Rows lie `pitch` elements apart, in batches of `batchRows`, which start `batchStep` rows apart.
    int64_t pitch;
    int64_t batchRows;
    int64_t batchStep;
    // Each row has this many labels. With none to pick, it may still have one that only masks it.
    int64_t picks;
    int64_t ignoreIndex;
    int64_t labelBytes;
    // The slabs start `slabRows` rows apart.
    Slabs slabs;
    int64_t slabRows;
    TileShape tile;
    LogitsForm form;
    FloatType gradientType;
};

struct CrossEntropyTiling {
    RowsTiling logits;
    uint32_t isLong;
    // The one factor of a gradient that the forward writes.
    float gradientScale;
    // The backward's factors, each kFloat32 or kAbsent.
    FloatType weightsType;
    FloatType upstreamType;
    FloatType divisorType;
};

struct LogProbsTiling {
    RowsTiling logits;
    int64_t ranks;
    // Whether the forward sums z and exp(2y) too.
    uint32_t allMoments;
    // The backward's upstream gradients, each kFloat32 or kAbsent.
    FloatType dlogProbsType;
    FloatType dentropyType;
};

struct DivergenceTiling {
    RowsTiling logits;
    LogitsForm teacherForm;
    // The mixture's weights, 1 - beta and beta.
    float studentWeight;
    float teacherWeight;
};

struct LossMergeTiling {
    int64_t rows;
    int64_t ranks;
};

struct LossSumTiling {
    int64_t rows;
    TileShape tile;
    FloatType weightsType;
    uint32_t mean;
};

struct ScaleTiling {
    int64_t elements;
    TileShape tile;
    FloatType xType;
    FloatType yType;
};

}  // namespace mindspeed_ops
