// MindspeedColumnSum: definition, shape inference and tiling.
#include "../../op_kernel/common/column_sum_tiling.h"
#include "op_def.h"
#include "tiling.h"

namespace mindspeed_ops {
namespace {

struct ColumnSumTypes {
    ge::DataType total;
    ge::DataType partials = ge::DT_FLOAT;
};

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& partials = *context->GetRequiredInputShape(0);
    *context->GetOutputShape(0) = gert::Shape({partials.GetDim(1)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    // 512 bytes of floats: the shortest burst that copies at full rate.
    constexpr int64_t kStripStep = 128;
    const Platform platform(context);
    ColumnSumTiling& tiling = *context->GetTilingData<ColumnSumTiling>();
    tiling.rows = InputShape(context, 0).GetDim(0);
    tiling.cols = InputShape(context, 0).GetDim(1);
    tiling.totalType = OutputType(context, 0);
    if (tiling.cols > kMaxMatrixCols) return ge::GRAPH_FAILED;

    const int64_t strip =
        std::min<int64_t>(CeilDiv(tiling.cols, platform.vectorCores * kStripStep) * kStripStep, kNarrowCols);
    tiling.tile = BufferPlan(platform).Read(kFloat32).Tiles(1).Rows(3).Tallest(strip, tiling.rows);
    return SetLaunch(context, std::min(CeilDiv(tiling.cols, strip), platform.vectorCores));
}

struct MindspeedColumnSum : TypedOpDef<ColumnSumTypes> {
    explicit MindspeedColumnSum(const char* name)
        : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("partials", &ColumnSumTypes::partials);
        Result("total", &ColumnSumTypes::total);
        Implement(InferShape, Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedColumnSum);

}  // namespace mindspeed_ops
