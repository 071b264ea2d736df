// MindspeedClippedSwiglu and its gradient: definitions, shape inference and tiling.
#include "../../op_kernel/activation/swiglu_tiling.h"
#include "../../op_kernel/common/layout.h"
#include "../common/op_def.h"
#include "../common/row_tiles.h"

namespace mindspeed_ops {
namespace {

struct SwigluTypes {
    ge::DataType all;
};

template <bool backward>
ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& gateUp = *context->GetRequiredInputShape(0);
    const gert::Shape y({gateUp.GetDim(0), gateUp.GetDim(1) / 2});
    *context->GetOutputShape(0) = backward ? gateUp : y;
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const FloatType type = InputType(context, 0);
    const int64_t rows = InputShape(context, 0).GetDim(0), cols = InputShape(context, 0).GetDim(1) / 2;
    const int64_t cores = CoresForRows(platform, rows, cols);
    BufferPlan buffers = BufferPlan(platform).Read(type).Read(type).Write(type).Tiles(2);
    if (backward) buffers.Read(type).Write(type).Tiles(2).Floats(kMaxBitsFloats + kSelectScratchFloats);
    const auto attribute = [context](size_t index) { return *context->GetAttrs()->GetFloat(index); };
    const TileShape tile = TileForRows(buffers, cols, CeilDiv(rows, cores));
    *context->GetTilingData<SwigluTiling>() = {rows, cols, tile, type, attribute(0), attribute(1), attribute(2)};
    return SetLaunch(context, cores);
}

template <bool backward>
struct SwigluDef : TypedOpDef<SwigluTypes> {
    explicit SwigluDef(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("gate_up", &SwigluTypes::all);
        if (backward) Required("dy", &SwigluTypes::all);
        for (const char* attribute : {"alpha", "limit", "up_bias"}) Attr(attribute).Float();
        Result(backward ? "dgate_up" : "y", &SwigluTypes::all);
        Implement(InferShape<backward>, Tiling<backward>);
    }
};

using MindspeedClippedSwiglu = SwigluDef<false>;
using MindspeedClippedSwigluGrad = SwigluDef<true>;

}  // namespace

OP_ADD(MindspeedClippedSwiglu);
OP_ADD(MindspeedClippedSwigluGrad);

}  // namespace mindspeed_ops
