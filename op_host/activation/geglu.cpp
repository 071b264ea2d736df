// MindspeedGeglu and its gradient: definitions, shape inference and tiling.
#include "../../op_kernel/activation/geglu_tiling.h"
#include "../common/op_def.h"
#include "../common/row_tiles.h"

namespace mindspeed_ops {
namespace {

struct GegluTypes {
    ge::DataType all;
};

template <bool backward>
ge::graphStatus InferShape(gert::InferShapeContext* context) {
    for (size_t output = 0; output < (backward ? 2 : 1); ++output)
        *context->GetOutputShape(output) = *context->GetRequiredInputShape(0);
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const FloatType type = InputType(context, 0);
    const int64_t rows = InputShape(context, 0).GetDim(0), cols = InputShape(context, 0).GetDim(1);
    const int64_t cores = CoresForRows(platform, rows, cols);
    BufferPlan buffers = BufferPlan(platform).Read(type).Read(type).Write(type).Tiles(2);
    if (backward) buffers.Read(type).Write(type).Tiles(2);
    *context->GetTilingData<GegluTiling>() = {rows, cols, TileForRows(buffers, cols, CeilDiv(rows, cores)), type};
    return SetLaunch(context, cores);
}

template <bool backward>
struct GegluDef : TypedOpDef<GegluTypes> {
    explicit GegluDef(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        for (const char* input : {"gate", "up"}) Required(input, &GegluTypes::all);
        if (backward) Required("dy", &GegluTypes::all);
        Result(backward ? "dgate" : "y", &GegluTypes::all);
        if (backward) Result("dup", &GegluTypes::all);
        Implement(InferShape<backward>, Tiling<backward>);
    }
};

using MindspeedGeglu = GegluDef<false>;
using MindspeedGegluGrad = GegluDef<true>;

}  // namespace

OP_ADD(MindspeedGeglu);
OP_ADD(MindspeedGegluGrad);

}  // namespace mindspeed_ops
