// The cross entropy's five operators: definitions, shape inference and tiling.
#include "logits.h"

namespace mindspeed_ops::loss {
namespace {

int64_t MostTileRows(const RowsTiling& tiling, int64_t cores) {
    return std::min<int64_t>(CeilDiv(tiling.rows, cores), kBatchRows);
}

CrossEntropyTiling& ReadCall(gert::TilingContext* context) {
    CrossEntropyTiling& tiling = *context->GetTilingData<CrossEntropyTiling>();
    tiling = {};
    tiling.logits = ReadRows(context);
    return tiling;
}

namespace forward {

// A gradient_scale of zero asks for no gradient.
enum Attribute : size_t { kGradientScale = kGradientAttributes };
enum Output : size_t { kLosses, kCounted, kStats, kDlogits };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const int64_t rows = IntOf(context, kRows);
    *context->GetOutputShape(kLosses) = *context->GetOutputShape(kCounted) = gert::Shape({rows});
    *context->GetOutputShape(kStats) = gert::Shape({2, rows});
    *context->GetOutputShape(kDlogits) = ShapeIf(FloatOf(context, kGradientScale) != 0, GradientShape(context));
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    CrossEntropyTiling& tiling = ReadCall(context);
    RowsTiling& logits = tiling.logits;
    tiling.gradientScale = FloatOf(context, kGradientScale);
    if (tiling.gradientScale != 0) ReadGradient(context, kDlogits, logits);
    // The cap takes about as much room as all the rest.
    const uint32_t shrink = logits.form.softcap != 0 ? 2 : 1;
    tiling.isLong = logits.classes > kMaxShortRow / shrink;
    const bool isFloat = logits.form.type == kFloat32;
    const bool canDifferentiate =
        tiling.isLong && isFloat && logits.gradientType != kFloat32 && logits.classes == logits.allClasses;
    if (logits.rows > kMaxMatrixCols || (logits.gradientType != kAbsent && !canDifferentiate)) return ge::GRAPH_FAILED;
    const int64_t cores = CoresForRows(platform, logits.rows, logits.classes);
    if (tiling.isLong) {
        // LongRows takes 183 KiB at most. Only the LM head's logits have a cap, and those are floats.
        const uint32_t cols = kStripBytes / (isFloat ? 4 : 2) / shrink;
        logits.tile = {1, cols, cols, logits.gradientType == kAbsent ? 2u : 1u};
    } else {
        BufferPlan buffers = ReadingBuffers(platform, {logits.form}).Tiles(1).PerRow(kRepeatFloats);
        buffers.Floats(kLossBatchFloats + kHalfRowFloats + kBatchRows * (kBlockFloats + 2));
        logits.tile = buffers.Tallest(std::max<int64_t>(logits.classes, 1), MostTileRows(logits, cores));
    }
    return SetLaunch(context, cores);
}

}  // namespace forward

namespace backward {

enum Input : size_t { kStats = kRowsInputs, kWeights, kUpstream, kDivisor };

ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    CrossEntropyTiling& tiling = ReadCall(context);
    RowsTiling& logits = tiling.logits;
    if (logits.rows > kMaxMatrixCols) return ge::GRAPH_FAILED;
    ReadGradient(context, 0, logits);
    tiling.weightsType = InputType(context, kWeights);
    tiling.upstreamType = InputType(context, kUpstream);
    tiling.divisorType = InputType(context, kDivisor);
    BufferPlan buffers = ReadingBuffers(platform, {logits.form}).Write(logits.gradientType);
    buffers.Tiles(1).Floats(kBatchRows * (2 * kBlockFloats + 3));
    const int64_t cores = CoresForRows(platform, logits.rows, logits.classes);
    logits.tile = TileForRows(buffers, logits.classes, MostTileRows(logits, cores));
    return SetLaunch(context, cores);
}

}  // namespace backward

struct MindspeedCrossEntropy : RowsDef {
    explicit MindspeedCrossEntropy(const char* name) : RowsDef(name) {
        for (const char* output : {"losses", "counted", "stats"}) Result(output, &LossTypes::wide);
        Gradient();
        Attr("gradient_scale").Float();
        Implement(forward::InferShape, forward::Tiling);
    }
};

struct MindspeedCrossEntropyGrad : RowsDef {
    explicit MindspeedCrossEntropyGrad(const char* name) : RowsDef(name) {
        Required("stats", &LossTypes::wide);
        for (const char* factor : {"weights", "upstream", "divisor"}) Optional(factor, &LossTypes::wide);
        Gradient();
        Implement(InferGradientShape, backward::Tiling);
    }
};

ge::graphStatus InferMergeShape(gert::InferShapeContext* context) {
    const gert::Shape& counted = *context->GetRequiredInputShape(1);
    *context->GetOutputShape(0) = counted;
    *context->GetOutputShape(1) = gert::Shape({2, counted.GetDim(0)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus MergeTiling(gert::TilingContext* context) {
    const int64_t rows = InputShape(context, 0).GetDim(2);
    *context->GetTilingData<LossMergeTiling>() = {rows, InputShape(context, 0).GetDim(0)};
    return SetLaunch(context, std::clamp<int64_t>(CeilDiv(rows, kBatchRows), 1, Platform(context).vectorCores));
}

struct MindspeedLossMerge : TypedOpDef<LossTypes> {
    explicit MindspeedLossMerge(const char* name) : TypedOpDef(name, {{ge::DT_FLOAT, ge::DT_FLOAT}}) {
        for (const char* input : {"shares", "counted"}) Required(input, &LossTypes::wide);
        for (const char* output : {"losses", "stats"}) Result(output, &LossTypes::wide);
        Implement(InferMergeShape, MergeTiling);
    }
};

ge::graphStatus InferSumShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = *context->GetOutputShape(1) = gert::Shape({1});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus SumTiling(gert::TilingContext* context) {
    const int64_t rows = InputShape(context, 0).GetShapeSize();
    const BufferPlan buffers = BufferPlan(Platform(context)).Read(kFloat32).Read(kFloat32).Read(kFloat32).Tiles(4);
    *context->GetTilingData<LossSumTiling>() = {rows, TileForRows(buffers, rows, 1), InputType(context, 2),
                                                *context->GetAttrs()->GetBool(0)};
    return SetLaunch(context, 1);
}

struct MindspeedLossSum : TypedOpDef<LossTypes> {
    explicit MindspeedLossSum(const char* name) : TypedOpDef(name, {{ge::DT_FLOAT, ge::DT_FLOAT}}) {
        for (const char* input : {"losses", "counted"}) Required(input, &LossTypes::wide);
        Optional("weights", &LossTypes::wide);
        Attr("mean").Bool();
        for (const char* output : {"total", "divisor"}) Result(output, &LossTypes::wide);
        Implement(InferSumShape, SumTiling);
    }
};

ge::graphStatus ScalingTiling(gert::TilingContext* context) {
    const Platform platform(context);
    const int64_t elements = InputShape(context, 0).GetShapeSize();
    const FloatType xType = InputType(context, 0), yType = OutputType(context, 0);
    const TileShape tile = BufferPlan(platform).Read(xType).Write(yType).Tiles(1).Widest();
    *context->GetTilingData<ScaleTiling>() = {elements, tile, xType, yType};
    return SetLaunch(context, std::min(CeilDiv(elements, tile.cols), platform.vectorCores));
}

struct MindspeedLossScale : TypedOpDef<LossTypes> {
    explicit MindspeedLossScale(const char* name) : TypedOpDef(name, Combinations({ge::DT_INT64})) {
        Required("x", &LossTypes::logits);
        for (const char* factor : {"upstream", "divisor"}) Required(factor, &LossTypes::wide);
        Result("y", &LossTypes::gradient);
        Implement(InferLikeFirstInput, ScalingTiling);
    }
};

}  // namespace

OP_ADD(MindspeedCrossEntropy);
OP_ADD(MindspeedCrossEntropyGrad);
OP_ADD(MindspeedLossMerge);
OP_ADD(MindspeedLossSum);
OP_ADD(MindspeedLossScale);

}  // namespace mindspeed_ops::loss
