// The launches for log-probabilities, which the bindings for given logits, for an LM head and for a divergence all use.
#pragma once

#include "aclnn_mindspeed_log_probs.h"
#include "aclnn_mindspeed_log_probs_grad.h"
#include "aclnn_mindspeed_log_probs_merge.h"
#include "logits.h"

namespace mindspeed_ops::loss {

inline void CheckClasses(const char* op, const Vocabulary& vocabulary) {
    TORCH_CHECK_VALUE(vocabulary.all <= kMaxClasses, op, ": the kernels take up to ", kMaxClasses, " classes, got ",
                      vocabulary.all);
}

// Labels of [..., K].
inline Targets PicksOf(const char* op, const Tensor& labels, int64_t ignoreIndex, const Vocabulary& vocabulary) {
    const int64_t picks = labels.size(-1);
    TORCH_CHECK_VALUE(picks >= 1 && picks <= kMaxLabels, op, ": the kernels take 1 to ", kMaxLabels,
                      " labels a token, got ", picks);
    CheckClasses(op, vocabulary);
    return {Flat(labels), picks, ignoreIndex, vocabulary};
}

// Room for so many floats for each row of a tensor [..., n].
inline Tensor ForEachRow(const Tensor& like, int64_t floats) {
    std::vector<c10::SymInt> shape = like.sym_sizes().vec();
    shape.back() = floats;
    return Output(like, shape, at::kFloat);
}

// One of the floats of each row, as a tensor of its own.
inline Tensor ColumnOf(const Tensor& records, int64_t column, at::ScalarType type = at::kFloat, bool wanted = true) {
    const Tensor result = Output(records, RowShape(records), type, wanted);
    return wanted && !records.is_meta() ? result.copy_(records.select(-1, column)) : result;
}

// Fills logProbs [rows, picks] and stats [rows, kStatistics].
inline void MeasureSoftmax(const Logits& logits, const Targets& targets, bool allMoments, const Tensor& logProbs,
                           const Tensor& stats) {
    const Tensor own = Output(stats, {1, logits.rows, kPicked + targets.picks}, at::kFloat);
    WithRowsAttributes(logits, targets, [&](auto... attributes) {
        MINDSPEED_LAUNCH(aclnnMindspeedLogProbs, logits.span, targets.labels, logits.transform.bias, attributes...,
                         allMoments, own);
        const Tensor all = targets.vocabulary.IsSharded() ? targets.vocabulary.Gather(own) : own;
        MINDSPEED_LAUNCH(aclnnMindspeedLogProbsMerge, all, targets.labels, attributes..., logProbs, stats);
    });
}

inline void DifferentiateLogProbs(const Logits& logits, const Targets& targets, const Tensor& stats,
                                  const OptionalTensor& dlogProbs, const OptionalTensor& dentropy,
                                  const Dlogits& dlogits) {
    WithRowsAttributes(logits, targets, [&](auto... attributes) {
        MINDSPEED_LAUNCH(aclnnMindspeedLogProbsGrad, logits.span, targets.labels, logits.transform.bias, stats,
                         dlogProbs, dentropy, attributes..., dlogits.slabRows, dlogits.span);
    });
}

// log_probs, entropy, mean, log_squares, top and stats, as both forwards return them.
using LogProbsResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

inline LogProbsResults ResultsOf(const Tensor& logProbs, const Tensor& stats, bool statistics) {
    return {logProbs,
            ColumnOf(stats, kRowEntropy),
            ColumnOf(stats, kRowMean, at::kFloat, statistics),
            ColumnOf(stats, kRowLogSquares, at::kFloat, statistics),
            ColumnOf(stats, kRowTop, at::kLong, statistics),
            stats};
}

}  // namespace mindspeed_ops::loss
