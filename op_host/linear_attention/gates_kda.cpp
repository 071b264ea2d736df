// MindspeedKdaGate and MindspeedKdaGateGrad: definitions, shape inference and tiling.
#include "../common/op_def.h"
#include "channel_gate.h"

namespace mindspeed_ops {
namespace {

enum Input : size_t { kG, kALog, kDtBias, kDy };
enum Attribute : size_t { kForm, kBound, kSlices };
enum Output : size_t { kDg, kDaLog, kDdtBias };

struct GateTypes {
    ge::DataType g;
    ge::DataType y;
    ge::DataType wide = ge::DT_FLOAT;
};

std::vector<GateTypes> Combinations() {
    std::vector<GateTypes> all;
    for (ge::DataType g : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) {
        for (ge::DataType y : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) all.push_back({g, y});
    }
    return all;
}

ge::graphStatus InferBackward(gert::InferShapeContext* context) {
    const gert::Shape& g = *context->GetRequiredInputShape(kG);
    const int64_t slices = *context->GetAttrs()->GetInt(kSlices), strips = CeilDiv(g.GetDim(2), kNarrowCols);
    *context->GetOutputShape(kDaLog) = ShapeIf(HasInput(context, kALog), gert::Shape({strips * slices, g.GetDim(1)}));
    *context->GetOutputShape(kDdtBias) =
        ShapeIf(HasInput(context, kDtBias), gert::Shape({slices, g.GetDim(1), g.GetDim(2)}));
    return InferLikeFirstInput(context);
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const gert::Shape& g = InputShape(context, kG);
    const int64_t tokens = g.GetDim(0), heads = g.GetDim(1), keyDim = g.GetDim(2);
    const int64_t slices = *context->GetAttrs()->GetInt(kSlices);
    if (heads < 1 || keyDim < 1 || heads * keyDim > kMaxMatrixCols || slices < 1) return ge::GRAPH_FAILED;
    const FloatType type = InputType(context, kG), yType = backward ? InputType(context, kDy) : OutputType(context, 0);
    BufferPlan buffers = BufferPlan(platform).Read(type).Tiles(1 + kSoftplusScratchTiles).Rows(1);
    backward ? buffers.Read(yType).Write(type).Tiles(4) : buffers.Write(yType);
    const TileShape tile = buffers.Tallest(std::min<int64_t>(keyDim, kNarrowCols), CeilDiv(tokens, slices));
    *context->GetTilingData<KdaGateTiling>() = {
        tokens, heads, keyDim, slices, tile, ChannelGateOf(context, kALog, kForm), type, yType};
    return SetLaunch(context, std::min(heads * CeilDiv(keyDim, kNarrowCols) * slices, platform.vectorCores));
}

template <bool backward>
struct KdaGateDef : TypedOpDef<GateTypes> {
    explicit KdaGateDef(const char* name) : TypedOpDef(name, Combinations()) {
        Required("g", &GateTypes::g);
        for (const char* parameter : {"a_log", "dt_bias"}) Optional(parameter, &GateTypes::wide);
        if (backward) Required("dy", &GateTypes::y);
        Attr("form").Int();
        Attr("bound").Float();
        Attr("slices").Int();
        if (backward) {
            Result("dg", &GateTypes::g);
            for (const char* partials : {"da_log", "ddt_bias"}) Result(partials, &GateTypes::wide);
        } else {
            Result("y", &GateTypes::y);
        }
        Implement(backward ? InferBackward : InferLikeFirstInput, Tiling<backward>);
    }
};

using MindspeedKdaGate = KdaGateDef<false>;
using MindspeedKdaGateGrad = KdaGateDef<true>;

}  // namespace

OP_ADD(MindspeedKdaGate);
OP_ADD(MindspeedKdaGateGrad);

}  // namespace mindspeed_ops
