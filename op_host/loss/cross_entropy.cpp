// The cross entropy's five operators: definitions, shape inference and tiling.
#include "../../op_kernel/loss/tiling.h"
#include "../common/op_def.h"
#include "../common/row_tiles.h"

namespace mindspeed_ops {
namespace {

struct LossTypes {
    ge::DataType logits;
    ge::DataType gradient;
    ge::DataType labels = ge::DT_INT64;
    ge::DataType wide = ge::DT_FLOAT;
};

// With the 16-bit gradients of float logits, which the cube takes.
std::vector<LossTypes> Combinations() {
    std::vector<LossTypes> all;
    for (const ge::DataType labels : {ge::DT_INT32, ge::DT_INT64}) {
        for (const ge::DataType type : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) {
            all.push_back({type, type, labels});
            if (type != ge::DT_FLOAT) all.push_back({ge::DT_FLOAT, type, labels});
        }
    }
    return all;
}

// Both directions start with these.
enum SharedInput : size_t { kLogits, kLabels, kSharedInputs };
enum SharedAttribute : size_t { kIgnoreIndex, kFirstClass, kAllClasses, kSharedAttributes };

CrossEntropyTiling& ReadCall(gert::TilingContext* context) {
    CrossEntropyTiling& tiling = *context->GetTilingData<CrossEntropyTiling>();
    tiling = {};
    tiling.rows = InputShape(context, kLogits).GetDim(0);
    tiling.classes = InputShape(context, kLogits).GetDim(1);
    tiling.firstClass = *context->GetAttrs()->GetInt(kFirstClass);
    tiling.allClasses = *context->GetAttrs()->GetInt(kAllClasses);
    tiling.ignoreIndex = *context->GetAttrs()->GetInt(kIgnoreIndex);
    tiling.labelBytes = context->GetOptionalInputDesc(kLabels)->GetDataType() == ge::DT_INT32 ? 4 : 8;
    tiling.logitsType = InputType(context, kLogits);
    return tiling;
}

int64_t MostTileRows(const CrossEntropyTiling& tiling, int64_t cores) {
    return std::min<int64_t>(CeilDiv(tiling.rows, cores), kBatchRows);
}

namespace forward {

// A gradient_scale of zero asks for no gradient.
enum Attribute : size_t { kGradientScale = kSharedAttributes };
enum Output : size_t { kLosses, kCounted, kStats, kDlogits };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& logits = *context->GetRequiredInputShape(kLogits);
    *context->GetOutputShape(kLosses) = *context->GetOutputShape(kCounted) = gert::Shape({logits.GetDim(0)});
    *context->GetOutputShape(kStats) = gert::Shape({2, logits.GetDim(0)});
    *context->GetOutputShape(kDlogits) = ShapeIf(*context->GetAttrs()->GetFloat(kGradientScale) != 0, logits);
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    CrossEntropyTiling& tiling = ReadCall(context);
    tiling.gradientScale = *context->GetAttrs()->GetFloat(kGradientScale);
    tiling.gradientType = OutputType(context, kDlogits, tiling.gradientScale != 0);
    const bool isLong = tiling.classes > kMaxShortRow, isFloat = tiling.logitsType == kFloat32;
    const bool canDifferentiate =
        isLong && isFloat && tiling.gradientType != kFloat32 && tiling.classes == tiling.allClasses;
    if (tiling.rows > kMaxMatrixCols || (tiling.gradientType != kAbsent && !canDifferentiate)) return ge::GRAPH_FAILED;
    const int64_t cores = CoresForRows(platform, tiling.rows, tiling.classes);
    if (isLong) {
        // LongRows takes 180 KiB at most.
        const uint32_t cols = kStripBytes / (isFloat ? 4 : 2);
        tiling.tile = {1, cols, cols, tiling.gradientType == kAbsent ? 2u : 1u};
    } else {
        BufferPlan buffers = BufferPlan(platform).Read(tiling.logitsType).Tiles(1).PerRow(kRepeatFloats);
        buffers.Floats(kLossBatchFloats + kHalfRowFloats + kBatchRows * (kBlockFloats + 2));
        tiling.tile = buffers.Tallest(std::max<int64_t>(tiling.classes, 1), MostTileRows(tiling, cores));
    }
    return SetLaunch(context, cores);
}

}  // namespace forward

namespace backward {

enum Input : size_t { kStats = kSharedInputs, kWeights, kUpstream, kDivisor };

ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    CrossEntropyTiling& tiling = ReadCall(context);
    if (tiling.rows > kMaxMatrixCols) return ge::GRAPH_FAILED;
    tiling.gradientType = OutputType(context, 0);
    tiling.weightsType = InputType(context, kWeights);
    tiling.upstreamType = InputType(context, kUpstream);
    tiling.divisorType = InputType(context, kDivisor);
    BufferPlan buffers = BufferPlan(platform).Read(tiling.logitsType).Write(tiling.gradientType);
    buffers.Tiles(1).Floats(kBatchRows * (2 * kBlockFloats + 3));
    const int64_t cores = CoresForRows(platform, tiling.rows, tiling.classes);
    tiling.tile = TileForRows(buffers, tiling.classes, MostTileRows(tiling, cores));
    return SetLaunch(context, cores);
}

}  // namespace backward

class CrossEntropyDef : public TypedOpDef<LossTypes> {
protected:
    explicit CrossEntropyDef(const char* name) : TypedOpDef(name, Combinations()) {
        Required("logits", &LossTypes::logits);
        Required("labels", &LossTypes::labels);
        for (const char* attribute : {"ignore_index", "first_class", "all_classes"}) Attr(attribute).Int();
    }
};

struct MindspeedCrossEntropy : CrossEntropyDef {
    explicit MindspeedCrossEntropy(const char* name) : CrossEntropyDef(name) {
        Attr("gradient_scale").Float();
        for (const char* output : {"losses", "counted", "stats"}) Result(output, &LossTypes::wide);
        Result("dlogits", &LossTypes::gradient);
        Implement(forward::InferShape, forward::Tiling);
    }
};

struct MindspeedCrossEntropyGrad : CrossEntropyDef {
    explicit MindspeedCrossEntropyGrad(const char* name) : CrossEntropyDef(name) {
        Required("stats", &LossTypes::wide);
        for (const char* factor : {"weights", "upstream", "divisor"}) Optional(factor, &LossTypes::wide);
        Result("dlogits", &LossTypes::gradient);
        Implement(InferLikeFirstInput, backward::Tiling);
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
    const FloatType type = OutputType(context, 0);
    const TileShape tile = BufferPlan(platform).Read(kFloat32).Write(type).Tiles(1).Widest();
    *context->GetTilingData<ScaleTiling>() = {elements, tile, type};
    return SetLaunch(context, std::min(CeilDiv(elements, tile.cols), platform.vectorCores));
}

struct MindspeedLossScale : TypedOpDef<LossTypes> {
    explicit MindspeedLossScale(const char* name)
        : TypedOpDef(name,
                     {{ge::DT_FLOAT, ge::DT_BF16}, {ge::DT_FLOAT, ge::DT_FLOAT16}, {ge::DT_FLOAT, ge::DT_FLOAT}}) {
        for (const char* input : {"x", "upstream", "divisor"}) Required(input, &LossTypes::wide);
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

}  // namespace mindspeed_ops
