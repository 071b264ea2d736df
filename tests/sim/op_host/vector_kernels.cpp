// The operator that tests the vector unit's instructions.
#include "../../../op_host/common/op_def.h"
#include "../../../op_host/common/tiling.h"
#include "../op_kernel/tiling.h"

namespace mindspeed_ops {
namespace {

struct VectorTypes {
    ge::DataType all;
};

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = gert::Shape({256});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const auto* attributes = context->GetAttrs();
    context->SetTilingKey(*attributes->GetInt(0));
    context->GetTilingData<BugTiling>()->planted = *attributes->GetInt(1);
    return SetLaunch(context, 1);
}

struct MindspeedVector : TypedOpDef<VectorTypes> {
    explicit MindspeedVector(const char* name) : TypedOpDef(name, {{ge::DT_FLOAT}}) {
        for (const char* input : {"a", "b"}) Required(input, &VectorTypes::all);
        for (const char* attribute : {"key", "variant"}) Attr(attribute).Int();
        Result("y", &VectorTypes::all);
        Implement(InferShape, Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedVector);

}  // namespace mindspeed_ops
