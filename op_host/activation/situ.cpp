// MindspeedSituGlu and its gradient: definitions, shape inference and tiling.
#include "../../op_kernel/activation/situ_tiling.h"
#include "../../op_kernel/common/layout.h"
#include "../common/op_def.h"
#include "../common/row_tiles.h"

namespace mindspeed_ops {
namespace {

struct SituTypes {
    ge::DataType all;
};

ge::graphStatus InferHalf(gert::InferShapeContext* context) {
    const gert::Shape& halves = *context->GetRequiredInputShape(0);
    *context->GetOutputShape(0) = gert::Shape({halves.GetDim(0), halves.GetDim(1) / 2});
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    SituTiling& tiling = *context->GetTilingData<SituTiling>();
    tiling.rows = InputShape(context, 0).GetDim(0);
    tiling.cols = InputShape(context, 0).GetDim(1) / 2;
    tiling.type = InputType(context, 0);
    tiling.beta = *context->GetAttrs()->GetFloat(0);
    tiling.linearBeta = *context->GetAttrs()->GetFloat(1);
    BufferPlan buffers(platform);
    buffers.Read(tiling.type).Read(tiling.type).Write(tiling.type).Tiles(2 + kSoftCapTiles);
    if (backward) buffers.Read(tiling.type).Write(tiling.type).Tiles(2);
    const int64_t cores = CoresForRows(platform, tiling.rows, tiling.cols);
    buffers.Floats(kSoftCapTiles * kBankSkewFloats + kMaxBitsFloats + kSelectScratchFloats);
    tiling.tile = TileForRows(buffers, tiling.cols, CeilDiv(tiling.rows, cores));
    return SetLaunch(context, cores);
}

template <bool backward>
struct SituDef : TypedOpDef<SituTypes> {
    explicit SituDef(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("gate_up", &SituTypes::all);
        if (backward) Required("dy", &SituTypes::all);
        for (const char* attribute : {"beta", "linear_beta"}) Attr(attribute).Float();
        Result(backward ? "dgate_up" : "y", &SituTypes::all);
        Implement(backward ? InferLikeFirstInput : InferHalf, Tiling<backward>);
    }
};

using MindspeedSituGlu = SituDef<false>;
using MindspeedSituGluGrad = SituDef<true>;

}  // namespace

OP_ADD(MindspeedSituGlu);
OP_ADD(MindspeedSituGluGrad);

}  // namespace mindspeed_ops
