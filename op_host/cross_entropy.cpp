// The cross entropy's four operators: definitions, shape inference and tiling.
#include "../op_kernel/cross_entropy/tiling.h"
#include "common/op_def.h"
#include "common/row_tiles.h"

namespace mindspeed_ops {
namespace {

struct LossTypes {
    ge::DataType logits;
    ge::DataType gradient;
    ge::DataType labels = ge::DT_INT64;
    ge::DataType wide = ge::DT_FLOAT;
};

// With `narrowing`, also the 16-bit gradients of float logits, which the cube takes.
std::vector<LossTypes> Combinations(bool narrowing) {
    std::vector<LossTypes> all;
    for (const ge::DataType labels : {ge::DT_INT32, ge::DT_INT64}) {
        for (const ge::DataType type : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) {
            all.push_back({type, type, labels});
            if (narrowing && type != ge::DT_FLOAT) all.push_back({ge::DT_FLOAT, type, labels});
        }
    }
    return all;
}

template <bool backward>
ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& logits = *context->GetRequiredInputShape(0);
    const gert::Shape perRow({logits.GetDim(0)}), stats({2, logits.GetDim(0)});
    if (backward) {
        *context->GetOutputShape(0) = logits;
    } else {
        *context->GetOutputShape(0) = *context->GetOutputShape(1) = perRow;
        *context->GetOutputShape(2) = stats;
    }
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    CrossEntropyTiling& tiling = *context->GetTilingData<CrossEntropyTiling>();
    tiling = {};
    tiling.rows = InputShape(context, 0).GetDim(0);
    tiling.classes = InputShape(context, 0).GetDim(1);
    if (tiling.rows > kMaxMatrixCols) return ge::GRAPH_FAILED;
    tiling.ignoreIndex = *context->GetAttrs()->GetInt(0);
    tiling.labelBytes = context->GetOptionalInputDesc(1)->GetDataType() == ge::DT_INT32 ? 4 : 8;
    tiling.logitsType = InputType(context, 0);
    BufferPlan buffers = BufferPlan(platform).Read(tiling.logitsType);
    if (backward) {
        tiling.gradientType = OutputType(context, 0);
        tiling.weightsType = InputType(context, 3);
        tiling.upstreamType = InputType(context, 4);
        tiling.divisorType = InputType(context, 5);
        buffers.Write(tiling.gradientType).Tiles(1).Floats(kBatchRows * (2 * kBlockFloats + 3));
    } else {
        buffers.Tiles(1).PerRow(kRepeatFloats).Floats(kHalfRowFloats + kBatchRows * (kBlockFloats + 7));
    }
    const int64_t cores = CoresForRows(platform, tiling.rows, tiling.classes);
    tiling.tile = TileForRows(buffers, tiling.classes, std::min<int64_t>(CeilDiv(tiling.rows, cores), kBatchRows));
    return SetLaunch(context, cores);
}

struct MindspeedCrossEntropy : TypedOpDef<LossTypes> {
    explicit MindspeedCrossEntropy(const char* name) : TypedOpDef(name, Combinations(false)) {
        Required("logits", &LossTypes::logits);
        Required("labels", &LossTypes::labels);
        Attr("ignore_index").Int();
        for (const char* output : {"losses", "counted", "stats"}) Result(output, &LossTypes::wide);
        Implement(InferShape<false>, Tiling<false>);
    }
};

struct MindspeedCrossEntropyGrad : TypedOpDef<LossTypes> {
    explicit MindspeedCrossEntropyGrad(const char* name) : TypedOpDef(name, Combinations(true)) {
        Required("logits", &LossTypes::logits);
        Required("labels", &LossTypes::labels);
        Required("stats", &LossTypes::wide);
        for (const char* factor : {"weights", "upstream", "divisor"}) Optional(factor, &LossTypes::wide);
        Attr("ignore_index").Int();
        Result("dlogits", &LossTypes::gradient);
        Implement(InferShape<true>, Tiling<true>);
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
OP_ADD(MindspeedLossSum);
OP_ADD(MindspeedLossScale);

}  // namespace mindspeed_ops
