// Log-probabilities and the entropy of given logits.
#include "log_probs.h"

namespace mindspeed_ops::loss::log_probs {

constexpr const char* kOp = "fused_log_probs";

LogProbsResults Forward(const Tensor& logits, const Tensor& labels, int64_t ignoreIndex, double temperature,
                        bool statistics, GroupName group, int64_t rank, int64_t ranks) {
    const Tensor logProbs = Output(logits, labels.sym_sizes(), at::kFloat), stats = ForEachRow(labels, kStatistics);
    if (!logits.is_meta()) {
        const Targets targets = PicksOf(kOp, labels, ignoreIndex, {kOp, logits.size(-1), rank, ranks, group});
        targets.vocabulary.Check(labels, ignoreIndex);
        const Logits rows(logits, {kOp, std::nullopt, 1, 0, temperature});
        if (rows.rows > 0) MeasureSoftmax(rows, targets, statistics, Rows(logProbs), Rows(stats));
    }
    return ResultsOf(logProbs, stats, statistics);
}

Tensor Gradient(const Tensor& logits, const Tensor& labels, const Tensor& stats, const OptionalTensor& dlogProbs,
                const OptionalTensor& dentropy, int64_t ignoreIndex, double temperature, int64_t rank, int64_t ranks) {
    const Tensor dlogits = OutputLike(logits);
    if (logits.is_meta() || logits.numel() == 0) return dlogits;
    DifferentiateLogProbs(Logits(logits, {kOp, std::nullopt, 1, 0, temperature}),
                          PicksOf(kOp, labels, ignoreIndex, {kOp, logits.size(-1), rank, ranks}), Rows(stats),
                          Rows(dlogProbs), Flat(dentropy), {Rows(dlogits)});
    return dlogits;
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Track(call.Result(1));
    call.Keep({"logits", "labels", "stats"});
}

void Differentiate(Backward& call) {
    call.Give({"logits"},
              call.Run("log_probs_backward", {{"dlog_probs", call.Upstream(0)}, {"dentropy", call.Upstream(1)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, kOp,
                    "log_probs_forward(Tensor logits, Tensor labels, int ignore_index, float temperature, "
                    "bool statistics, str? group=None, int rank=0, int ranks=1) -> (Tensor log_probs, Tensor entropy, "
                    "Tensor mean, Tensor log_squares, Tensor top, Tensor stats)")
        .Limits({{"V", 0, kMaxClasses}, {"K", 0, kMaxLabels}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradient>(
        library,
        "log_probs_backward(Tensor logits, Tensor labels, Tensor stats, Tensor? dlog_probs, Tensor? dentropy, "
        "int ignore_index, float temperature, int rank=0, int ranks=1) -> Tensor");
}

}  // namespace mindspeed_ops::loss::log_probs
