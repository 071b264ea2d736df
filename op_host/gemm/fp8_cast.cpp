// MindspeedFp8Cast: definition, shape inference and tiling.
#include "../../op_kernel/gemm/fp8/cast_tiling.h"
#include "../common/op_def.h"
#include "../common/tiling.h"

namespace mindspeed_ops {
namespace {

struct Fp8CastTypes {
    ge::DataType x;
    ge::DataType values;
    ge::DataType scales;
};

// The rows and the columns of x that share a scale.
enum Attribute : size_t { kTileRows, kTileCols, kPowersOfTwo };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& x = *context->GetRequiredInputShape(0);
    *context->GetOutputShape(0) = x;
    *context->GetOutputShape(1) = gert::Shape({CeilDiv(x.GetDim(0), *context->GetAttrs()->GetInt(kTileRows)),
                                               CeilDiv(x.GetDim(1), *context->GetAttrs()->GetInt(kTileCols))});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const int64_t cores = Platform(context).vectorCores, block = kFp8Block;
    const int64_t tileRows = *context->GetAttrs()->GetInt(kTileRows),
                  tileCols = *context->GetAttrs()->GetInt(kTileCols);
    Fp8CastTiling& tiling = *context->GetTilingData<Fp8CastTiling>();
    tiling.rows = InputShape(context, 0).GetDim(0);
    tiling.cols = InputShape(context, 0).GetDim(1);
    tiling.sharing = tileRows == 1 ? Fp8Sharing::kRow : tileCols == 1 ? Fp8Sharing::kColumn : Fp8Sharing::kSquare;
    tiling.taskCols = tileRows == 1 ? tileCols : block;
    tiling.type = InputType(context, 0);
    tiling.powersOfTwo = *context->GetAttrs()->GetBool(kPowersOfTwo);
    const bool known = tileRows == 1 ? tileCols > 0 : tileRows == block && (tileCols == 1 || tileCols == block);
    if (!known || tiling.rows < 1 || tiling.cols < 1 || tiling.cols > kMaxMatrixCols) return ge::GRAPH_FAILED;

    // Where each row has its own scales, the tasks can be cut so that every core has as many.
    const int64_t across = CeilDiv(tiling.cols, tiling.taskCols), share = CeilDiv(tiling.rows * across, cores);
    const int64_t even = std::max<int64_t>(CeilDiv(share, CeilDiv(share, block)), kPitchMultiple);
    tiling.taskRows = static_cast<uint32_t>(tileRows == 1 ? even : block);
    return SetLaunch(context, std::min(CeilDiv(tiling.rows, tiling.taskRows) * across, cores));
}

struct MindspeedFp8Cast : TypedOpDef<Fp8CastTypes> {
    explicit MindspeedFp8Cast(const char* name)
        : TypedOpDef(name, {{ge::DT_BF16, ge::DT_UINT8, ge::DT_FLOAT},
                            {ge::DT_FLOAT16, ge::DT_UINT8, ge::DT_FLOAT},
                            {ge::DT_FLOAT, ge::DT_UINT8, ge::DT_FLOAT}}) {
        Required("x", &Fp8CastTypes::x);
        Attr("tile_rows").Int();
        Attr("tile_cols").Int();
        Attr("powers_of_two").Bool();
        Result("values", &Fp8CastTypes::values);
        Result("scales", &Fp8CastTypes::scales);
        Implement(InferShape, Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedFp8Cast);

}  // namespace mindspeed_ops
