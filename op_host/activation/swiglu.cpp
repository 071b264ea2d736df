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

enum Input : size_t { kGate, kUp };

template <bool backward>
ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& gate = *context->GetRequiredInputShape(kGate);
    const bool isUpApart = HasInput(context, kUp);
    *context->GetOutputShape(0) = backward || isUpApart ? gate : gert::Shape({gate.GetDim(0), gate.GetDim(1) / 2});
    if (backward) *context->GetOutputShape(1) = ShapeIf(isUpApart, gate);
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const FloatType type = InputType(context, kGate);
    const bool isUpApart = InputType(context, kUp) != kAbsent;
    const gert::Shape& gate = InputShape(context, kGate);
    const int64_t rows = gate.GetDim(0), cols = gate.GetDim(1) / (isUpApart ? 1 : 2);
    const int64_t cores = CoresForRows(platform, rows, cols);
    BufferPlan buffers = BufferPlan(platform).Read(type).Read(type).Write(type).Tiles(2);
    if (backward) buffers.Read(type).Write(type).Tiles(2).Floats(kMaxBitsFloats + kSelectScratchFloats);
    const auto attribute = [context](size_t index) { return *context->GetAttrs()->GetFloat(index); };
    const SwigluConstants constants{attribute(0), attribute(1), attribute(2)};
    const TileShape tile = TileForRows(buffers, cols, CeilDiv(rows, cores));
    *context->GetTilingData<SwigluTiling>() = {rows, cols, tile, type, constants, isUpApart};
    return SetLaunch(context, cores);
}

template <bool backward>
struct SwigluDef : TypedOpDef<SwigluTypes> {
    explicit SwigluDef(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("gate", &SwigluTypes::all);
        Optional("up", &SwigluTypes::all);
        if (backward) Required("dy", &SwigluTypes::all);
        for (const char* attribute : {"alpha", "limit", "up_bias"}) Attr(attribute).Float();
        Result(backward ? "dgate" : "y", &SwigluTypes::all);
        if (backward) Result("dup", &SwigluTypes::all);
        Implement(InferShape<backward>, Tiling<backward>);
    }
};

using MindspeedClippedSwiglu = SwigluDef<false>;
using MindspeedClippedSwigluGrad = SwigluDef<true>;

}  // namespace

OP_ADD(MindspeedClippedSwiglu);
OP_ADD(MindspeedClippedSwigluGrad);

}  // namespace mindspeed_ops
