// The divergence of a student's LM head from a teacher's, as row functions of head_chunks.h.
//
// For each chunk the forward measures both softmaxes, and then sums the divergence. It keeps a few floats for each
// token, and the backward makes both models' logits again.
#include "aclnn_mindspeed_divergence.h"
#include "aclnn_mindspeed_divergence_grad.h"
#include "head_chunks.h"
#include "log_probs.h"

namespace mindspeed_ops::loss::divergence {

constexpr const char* kOp = "linear_divergence";

Targets MaskOf(const OptionalTensor& labels, int64_t ignoreIndex, const Vocabulary& vocabulary) {
    CheckClasses(kOp, vocabulary);
    return {Flat(labels), 0, ignoreIndex, vocabulary};
}

void CheckBeta(double beta) {
    TORCH_CHECK_VALUE(beta >= 0 && beta <= 1, kOp, ": beta must be from 0 to 1, got ", beta);
}

// The ranks' sums are added in their order, so that every rank gets the same bits in any batch.
void SumDivergence(const Logits& student, const Logits& teacher, const Targets& mask, double beta, const Tensor& stats,
                   const Tensor& teacherStats, const Tensor& sums) {
    const Tensor noPicks = Output(sums, {student.rows, 0}, at::kFloat);
    MeasureSoftmax(student, mask, false, noPicks, stats);
    MeasureSoftmax(teacher, mask, false, noPicks, teacherStats);
    WithRowsAttributes(student, mask, [&](auto... attributes) {
        MINDSPEED_LAUNCH(aclnnMindspeedDivergence, student.span, mask.labels, student.transform.bias, stats,
                         teacher.span, teacher.transform.bias, teacherStats, attributes..., teacher.transform.scale,
                         teacher.transform.softcap, 1 - beta, beta, sums);
    });
    if (mask.vocabulary.IsSharded()) SumPartials(mask.vocabulary.Gather(sums), sums);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> Forward(
    const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias, const Tensor& teacherHidden,
    const Tensor& teacherWeight, const OptionalTensor& teacherBias, const OptionalTensor& labels, double beta,
    int64_t ignoreIndex, c10::SymInt chunkSize, double logitScale, double softcap, double teacherScale,
    double teacherSoftcap, double temperature, GroupName group, int64_t rank, int64_t ranks) {
    CheckChunkSize(kOp, chunkSize);
    CheckBeta(beta);
    const Tensor stats = ForEachRow(hidden, kStatistics), teacherStats = ForEachRow(hidden, kStatistics);
    const Tensor sums = ForEachRow(hidden, kDivergenceSums);
    if (!hidden.is_meta()) {
        const Targets mask = MaskOf(labels, ignoreIndex, {kOp, weight.size(0), rank, ranks, group});
        mask.vocabulary.CheckShares(sums, CountRows(sums), "tokens");
        const int64_t rows = chunkSize.expect_int();
        const Head student(kOp, hidden, weight, {kOp, bias, logitScale, softcap, temperature}, rows);
        const Head teacher(kOp, teacherHidden, teacherWeight,
                           {kOp, teacherBias, teacherScale, teacherSoftcap, temperature}, rows);
        ForEachChunk(student, std::nullopt, [&](const Chunk& chunk, const Logits& logits, const auto&) {
            SumDivergence(logits, teacher.Project(chunk), chunk.Of(mask), beta, chunk.Of(Rows(stats)),
                          chunk.Of(Rows(teacherStats)), chunk.Of(Rows(sums)));
        });
    }
    return {ColumnOf(sums, kDivergence), ColumnOf(stats, kRowEntropy), stats, teacherStats, sums};
}

std::tuple<Tensor, Tensor, Tensor> Gradients(
    const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias, const Tensor& teacherHidden,
    const Tensor& teacherWeight, const OptionalTensor& teacherBias, const OptionalTensor& labels, const Tensor& stats,
    const Tensor& teacherStats, const Tensor& sums, const Tensor& upstream, double beta, int64_t ignoreIndex,
    c10::SymInt chunkSize, double logitScale, double softcap, double teacherScale, double teacherSoftcap,
    double temperature, bool forHidden, bool forWeight, bool forBias, GroupName group, int64_t rank, int64_t ranks) {
    CheckBeta(beta);
    const HeadInputs inputs{hidden, weight, bias, forHidden, forWeight, forBias};
    return GradientsOf(
        kOp, inputs, chunkSize, {group, rank, ranks}, [&](const auto& vocabulary, const auto& gradients) {
            const Targets mask = MaskOf(labels, ignoreIndex, vocabulary);
            const int64_t rows = chunkSize.expect_int();
            const Head student(kOp, hidden, weight, {kOp, bias, logitScale, softcap, temperature}, rows);
            const Head teacher(kOp, teacherHidden, teacherWeight,
                               {kOp, teacherBias, teacherScale, teacherSoftcap, temperature}, rows);
            const Tensor ofStudent = Rows(stats), ofTeacher = Rows(teacherStats), ofSums = Rows(sums),
                         g = Flat(upstream);
            ForEachChunk(student, gradients, [&](const Chunk& chunk, const Logits& p, const auto& dlogits) {
                const Logits q = teacher.Project(chunk);
                const Targets own = chunk.Of(mask);
                WithRowsAttributes(p, own, [&](auto... attributes) {
                    MINDSPEED_LAUNCH(aclnnMindspeedDivergenceGrad, p.span, own.labels, p.transform.bias,
                                     chunk.Of(ofStudent), q.span, q.transform.bias, chunk.Of(ofTeacher),
                                     chunk.Of(ofSums), chunk.Of(g), attributes..., dlogits->slabRows, q.transform.scale,
                                     q.transform.softcap, 1 - beta, beta, dlogits->span);
                });
            });
        });
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"hidden", "weight", "bias", "teacher_hidden", "teacher_weight", "teacher_bias", "labels", "stats",
               "teacher_stats", "sums"});
}

void Differentiate(Backward& call) {
    call.Give({"hidden", "weight", "bias"},
              call.Run("linear_divergence_backward", {{"upstream", call.Upstream(0)},
                                                      {"for_hidden", call.Needs("hidden")},
                                                      {"for_weight", call.Needs("weight")},
                                                      {"for_bias", call.Needs("bias")}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(
        library, kOp,
        "linear_divergence_forward(Tensor hidden, Tensor weight, Tensor? bias, Tensor teacher_hidden, "
        "Tensor teacher_weight, Tensor? teacher_bias, Tensor? labels, float beta, int ignore_index, SymInt chunk_size, "
        "float logit_scale, float softcap, float teacher_logit_scale, float teacher_softcap, float temperature, "
        "str? group=None, int rank=0, int ranks=1) "
        "-> (Tensor divergence, Tensor entropy, Tensor stats, Tensor teacher_stats, Tensor sums)")
        .Limits({{"V", 0, kMaxClasses}, {"H", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(
        library,
        "linear_divergence_backward(Tensor hidden, Tensor weight, Tensor? bias, Tensor teacher_hidden, "
        "Tensor teacher_weight, Tensor? teacher_bias, Tensor? labels, Tensor stats, Tensor teacher_stats, Tensor sums, "
        "Tensor upstream, float beta, int ignore_index, SymInt chunk_size, float logit_scale, float softcap, "
        "float teacher_logit_scale, float teacher_softcap, float temperature, bool for_hidden, bool for_weight, "
        "bool for_bias, str? group=None, int rank=0, int ranks=1) -> (Tensor, Tensor, Tensor)");
}

}  // namespace mindspeed_ops::loss::divergence
