// The operators for log-probabilities and divergences: definitions, shape inference and tiling.
#include "logits.h"

namespace mindspeed_ops::loss {
namespace {

// A RecordWriter holds three records, and a ScalarMath one repeat.
constexpr int64_t RecordFloats(int64_t floats) {
    return 3 * (floats + kRepeatFloats) + kRepeatFloats;
}

// These kernels take one row at a time.
ge::graphStatus LaunchByStrips(gert::TilingContext* context, RowsTiling& logits, const BufferPlan& buffers) {
    if (logits.picks > kMaxLabels || logits.allClasses > kMaxClasses) return ge::GRAPH_FAILED;
    logits.tile = TileForRows(buffers, logits.classes, 1);
    return SetLaunch(context, std::clamp<int64_t>(logits.rows, 1, Platform(context).vectorCores));
}

namespace log_probs {

enum Input : size_t { kBias = kRowsInputs, kStats, kDlogProbs, kDentropy };
enum Attribute : size_t { kAllMoments = kRowsAttributes };

LogProbsTiling& ReadCall(gert::TilingContext* context) {
    LogProbsTiling& tiling = *context->GetTilingData<LogProbsTiling>();
    tiling = {};
    tiling.logits = ReadRows(context);
    return tiling;
}

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = gert::Shape({1, IntOf(context, kRows), kPicked + IntOf(context, kPicks)});
    return ge::GRAPH_SUCCESS;
}

// The strips decide the order of a row's sums, so neither the labels' count nor all_moments has a say in them.
ge::graphStatus Tiling(gert::TilingContext* context) {
    LogProbsTiling& tiling = ReadCall(context);
    tiling.logits.form.biasType = InputType(context, kBias);
    tiling.allMoments = *context->GetAttrs()->GetBool(kAllMoments);
    BufferPlan buffers = ReadingBuffers(Platform(context), {tiling.logits.form});
    buffers.Tiles(2).Floats(kReducerFloats + RecordFloats(kPicked + kMaxLabels));
    return LaunchByStrips(context, tiling.logits, buffers);
}

ge::graphStatus InferMergeShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = gert::Shape({IntOf(context, kRows), IntOf(context, kPicks)});
    *context->GetOutputShape(1) = gert::Shape({IntOf(context, kRows), kStatistics});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus MergeTiling(gert::TilingContext* context) {
    LogProbsTiling& tiling = ReadCall(context);
    tiling.ranks = InputShape(context, 0).GetDim(0);
    return SetLaunch(context, std::clamp<int64_t>(tiling.logits.rows, 1, Platform(context).vectorCores));
}

ge::graphStatus GradientTiling(gert::TilingContext* context) {
    LogProbsTiling& tiling = ReadCall(context);
    RowsTiling& logits = tiling.logits;
    logits.form.biasType = InputType(context, kBias);
    ReadGradient(context, 0, logits);
    tiling.dlogProbsType = InputType(context, kDlogProbs);
    tiling.dentropyType = InputType(context, kDentropy);
    return LaunchByStrips(context, logits,
                          ReadingBuffers(Platform(context), {logits.form}).Write(logits.gradientType).Tiles(2));
}

}  // namespace log_probs

namespace divergence {

enum Input : size_t { kBias = kRowsInputs, kStats, kTeacherLogits, kTeacherBias };
// These follow the attributes that the operator shares with the others.
enum Attribute : size_t { kTeacherScale, kTeacherSoftcap, kStudentWeight, kTeacherWeight };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = gert::Shape({IntOf(context, kRows), kDivergenceSums});
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const size_t first = backward ? size_t{kGradientAttributes} : size_t{kRowsAttributes};
    DivergenceTiling& tiling = *context->GetTilingData<DivergenceTiling>();
    tiling = {ReadRows(context),
              {kFloat32, InputType(context, kTeacherBias), FloatOf(context, first + kTeacherScale),
               FloatOf(context, first + kTeacherSoftcap)},
              FloatOf(context, first + kStudentWeight),
              FloatOf(context, first + kTeacherWeight)};
    RowsTiling& logits = tiling.logits;
    logits.form.biasType = InputType(context, kBias);
    if (backward) ReadGradient(context, 0, logits);
    BufferPlan buffers = ReadingBuffers(Platform(context), {logits.form, tiling.teacherForm});
    buffers.Write(logits.gradientType).Tiles(5).Floats(kMaxBitsFloats + kSelectScratchFloats);
    buffers.Floats(RecordFloats(kDivergenceSums) + (backward ? 0 : kReducerFloats));
    return LaunchByStrips(context, logits, buffers);
}

template <bool backward>
struct Definition : RowsDef {
    explicit Definition(const char* name) : RowsDef(name) {
        Optional("bias", &LossTypes::wide);
        for (const char* input : {"stats", "teacher_logits"}) Required(input, &LossTypes::wide);
        Optional("teacher_bias", &LossTypes::wide);
        Required("teacher_stats", &LossTypes::wide);
        if (backward) {
            for (const char* input : {"sums", "upstream"}) Required(input, &LossTypes::wide);
            Gradient();
        } else {
            Result("sums", &LossTypes::wide);
        }
        for (const char* attribute : {"teacher_scale", "teacher_softcap", "student_weight", "teacher_weight"})
            Attr(attribute).Float();
        Implement(backward ? InferGradientShape : InferShape, Tiling<backward>);
    }
};

}  // namespace divergence

struct MindspeedLogProbs : RowsDef {
    explicit MindspeedLogProbs(const char* name) : RowsDef(name) {
        Optional("bias", &LossTypes::wide);
        Attr("all_moments").Bool();
        Result("moments", &LossTypes::wide);
        Implement(log_probs::InferShape, log_probs::Tiling);
    }
};

// The shares' moments take the place of the logits.
struct MindspeedLogProbsMerge : RowsDef {
    explicit MindspeedLogProbsMerge(const char* name) : RowsDef(name, "moments") {
        for (const char* output : {"log_probs", "stats"}) Result(output, &LossTypes::wide);
        Implement(log_probs::InferMergeShape, log_probs::MergeTiling);
    }
};

struct MindspeedLogProbsGrad : RowsDef {
    explicit MindspeedLogProbsGrad(const char* name) : RowsDef(name) {
        Optional("bias", &LossTypes::wide);
        Required("stats", &LossTypes::wide);
        for (const char* upstream : {"dlog_probs", "dentropy"}) Optional(upstream, &LossTypes::wide);
        Gradient();
        Implement(InferGradientShape, log_probs::GradientTiling);
    }
};

using MindspeedDivergence = divergence::Definition<false>;
using MindspeedDivergenceGrad = divergence::Definition<true>;

}  // namespace

OP_ADD(MindspeedLogProbs);
OP_ADD(MindspeedLogProbsMerge);
OP_ADD(MindspeedLogProbsGrad);
OP_ADD(MindspeedDivergence);
OP_ADD(MindspeedDivergenceGrad);

}  // namespace mindspeed_ops::loss
