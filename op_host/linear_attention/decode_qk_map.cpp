// MindspeedGdnQkMap: definition, shape inference and tiling.
#include "../../op_kernel/linear_attention/decode/tiling.h"
#include "../common/op_def.h"
#include "../common/slices.h"
#include "../common/tiling.h"

namespace mindspeed_ops {
namespace {

struct QkMapTypes {
    ge::DataType all;
};

// q and k are [rows, K], and the results [rows, group, K].
ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& q = *context->GetRequiredInputShape(0);
    *context->GetOutputShape(0) = *context->GetOutputShape(1) =
        gert::Shape({q.GetDim(0), *context->GetAttrs()->GetInt(0), q.GetDim(1)});
    return ge::GRAPH_SUCCESS;
}

// Each copy must start on a block, and a row of them must stay within an instruction's stride.
uint32_t CopiesSideBySide(int64_t group, int64_t cols) {
    int64_t copies = cols % kPitchMultiple == 0 ? std::clamp<int64_t>(2 * kNarrowCols / cols, 1, group) : 1;
    while (group % copies != 0) --copies;
    return static_cast<uint32_t>(copies);
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const int64_t rows = InputShape(context, 0).GetDim(0);
    const int64_t cols = InputShape(context, 0).GetDim(1);
    const int64_t group = *context->GetAttrs()->GetInt(0);
    if (cols > kMaxMappedKeyDim || group < 1 || group * cols > kMaxMatrixCols) return ge::GRAPH_FAILED;
    const FloatType type = InputType(context, 0);
    const uint32_t copies = CopiesSideBySide(group, cols);
    const int64_t slices = NormSlices(rows, group * cols, platform.vectorCores);

    // The two buffers on the way out, in tiles of floats.
    const int64_t outTiles = copies * (type == kFloat32 ? 2 : 1);
    BufferPlan buffers(platform);
    buffers.Read(type).Read(type).Tiles(2 + outTiles).RowDots().PerRow(2 + kBlockFloats);
    const TileShape tile = buffers.Tallest(cols, CeilDiv(rows, slices));
    *context->GetTilingData<QkMapTiling>() = {rows, group, tile, copies, type};
    return SetLaunch(context, slices);
}

struct MindspeedGdnQkMap : TypedOpDef<QkMapTypes> {
    explicit MindspeedGdnQkMap(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("q", &QkMapTypes::all);
        Required("k", &QkMapTypes::all);
        Attr("group").Int();
        Result("q_mapped", &QkMapTypes::all);
        Result("k_mapped", &QkMapTypes::all);
        Implement(InferShape, Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedGdnQkMap);

}  // namespace mindspeed_ops
