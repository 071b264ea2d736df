// MindspeedGroupBias: definition, shape inference and tiling.
#include "../../op_kernel/gemm/group_bias_tiling.h"
#include "../common/id_list.h"
#include "../common/op_def.h"
#include "../common/row_tiles.h"

namespace mindspeed_ops {
namespace {

struct BiasTypes {
    ge::DataType bias;
    ge::DataType id;
};

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const int64_t rows = *context->GetAttrs()->GetInt(0);
    *context->GetOutputShape(0) = gert::Shape({rows, context->GetRequiredInputShape(0)->GetDim(1)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const int64_t rows = *context->GetAttrs()->GetInt(0), cols = InputShape(context, 0).GetDim(1);
    *context->GetTilingData<GroupBiasTiling>() = {rows,
                                                  cols,
                                                  InputShape(context, 0).GetDim(0),
                                                  IdBytes(context, 1),
                                                  *context->GetAttrs()->GetBool(1),
                                                  InputType(context, 0)};
    return SetLaunch(context, CoresForRows(Platform(context), rows, cols));
}

std::vector<BiasTypes> Combinations() {
    std::vector<BiasTypes> all;
    for (ge::DataType bias : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) {
        for (ge::DataType id : {ge::DT_INT32, ge::DT_INT64}) all.push_back({bias, id});
    }
    return all;
}

struct MindspeedGroupBias : TypedOpDef<BiasTypes> {
    explicit MindspeedGroupBias(const char* name) : TypedOpDef(name, Combinations()) {
        Required("bias", &BiasTypes::bias);
        Required("groups", &BiasTypes::id);
        Attr("rows").Int();
        Attr("running_totals").Bool();
        Result("y", &BiasTypes::bias);
        Implement(InferShape, Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedGroupBias);

}  // namespace mindspeed_ops
