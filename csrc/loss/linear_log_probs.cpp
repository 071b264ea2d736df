// Log-probabilities and the entropy of an LM head, as row functions of head_chunks.h. The forward keeps a few floats
// for each token, and the backward makes the logits again.
#include "head_chunks.h"
#include "log_probs.h"

namespace mindspeed_ops::loss::linear_log_probs {

constexpr const char* kOp = "linear_log_probs";

LogProbsResults Forward(const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias, const Tensor& labels,
                        int64_t ignoreIndex, c10::SymInt chunkSize, double logitScale, double softcap,
                        double temperature, bool statistics, GroupName group, int64_t rank, int64_t ranks) {
    CheckChunkSize(kOp, chunkSize);
    const Tensor logProbs = Output(hidden, labels.sym_sizes(), at::kFloat), stats = ForEachRow(labels, kStatistics);
    if (!hidden.is_meta()) {
        const Targets targets = PicksOf(kOp, labels, ignoreIndex, {kOp, weight.size(0), rank, ranks, group});
        targets.vocabulary.Check(labels, ignoreIndex);
        const Head head(kOp, hidden, weight, {kOp, bias, logitScale, softcap, temperature}, chunkSize.expect_int());
        ForEachChunk(head, std::nullopt, [&](const Chunk& chunk, const Logits& logits, const std::optional<Dlogits>&) {
            MeasureSoftmax(logits, chunk.Of(targets), statistics, chunk.Of(Rows(logProbs)), chunk.Of(Rows(stats)));
        });
    }
    return ResultsOf(logProbs, stats, statistics);
}

std::tuple<Tensor, Tensor, Tensor> Gradients(const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias,
                                             const Tensor& labels, const Tensor& stats, const OptionalTensor& dlogProbs,
                                             const OptionalTensor& dentropy, int64_t ignoreIndex, c10::SymInt chunkSize,
                                             double logitScale, double softcap, double temperature, bool forHidden,
                                             bool forWeight, bool forBias, GroupName group, int64_t rank,
                                             int64_t ranks) {
    const HeadInputs inputs{hidden, weight, bias, forHidden, forWeight, forBias};
    return GradientsOf(
        kOp, inputs, chunkSize, {group, rank, ranks}, [&](const auto& vocabulary, const auto& gradients) {
            const Targets targets = PicksOf(kOp, labels, ignoreIndex, vocabulary);
            const Head head(kOp, hidden, weight, {kOp, bias, logitScale, softcap, temperature}, chunkSize.expect_int());
            const Tensor rowStats = Rows(stats);
            const OptionalTensor ofLabels = Rows(dlogProbs), ofEntropy = Flat(dentropy);
            ForEachChunk(head, gradients, [&](const Chunk& chunk, const Logits& logits, const auto& dlogits) {
                DifferentiateLogProbs(logits, chunk.Of(targets), chunk.Of(rowStats), chunk.Of(ofLabels),
                                      chunk.Of(ofEntropy), *dlogits);
            });
        });
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Track(call.Result(1));
    call.Keep({"hidden", "weight", "bias", "labels", "stats"});
}

void Differentiate(Backward& call) {
    call.Give({"hidden", "weight", "bias"}, call.Run("linear_log_probs_backward", {{"dlog_probs", call.Upstream(0)},
                                                                                   {"dentropy", call.Upstream(1)},
                                                                                   {"for_hidden", call.Needs("hidden")},
                                                                                   {"for_weight", call.Needs("weight")},
                                                                                   {"for_bias", call.Needs("bias")}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(library, kOp,
                    "linear_log_probs_forward(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, "
                    "int ignore_index, SymInt chunk_size, float logit_scale, float softcap, float temperature, "
                    "bool statistics, str? group=None, int rank=0, int ranks=1) -> (Tensor log_probs, Tensor entropy, "
                    "Tensor mean, Tensor log_squares, Tensor top, Tensor stats)")
        .Limits({{"V", 0, kMaxClasses}, {"H", 0, kMaxMatrixCols}, {"K", 0, kMaxLabels}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(
        library,
        "linear_log_probs_backward(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor stats, "
        "Tensor? dlog_probs, Tensor? dentropy, int ignore_index, SymInt chunk_size, float logit_scale, float softcap, "
        "float temperature, bool for_hidden, bool for_weight, bool for_bias, str? group=None, int rank=0, "
        "int ranks=1) -> (Tensor, Tensor, Tensor)");
}

}  // namespace mindspeed_ops::loss::linear_log_probs
