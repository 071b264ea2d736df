// The operators that test sim/ itself.
#include "../../../op_host/common/op_def.h"
#include "../../../op_host/common/tiling.h"
#include "../op_kernel/tiling.h"

namespace mindspeed_ops {
namespace {

struct Types {
    ge::DataType all;
};

ge::graphStatus LikeFirstInput(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = *context->GetRequiredInputShape(0);
    return ge::GRAPH_SUCCESS;
}

struct MindspeedBug : TypedOpDef<Types> {
    explicit MindspeedBug(const char* name) : TypedOpDef(name, {{ge::DT_FLOAT}}) {
        Required("x", &Types::all);
        Attr("key").Int();
        Attr("planted").Bool();
        Result("y", &Types::all);
        Implement(LikeFirstInput, [](gert::TilingContext* context) {
            context->GetTilingData<BugTiling>()->planted = *context->GetAttrs()->GetBool(1);
            context->SetTilingKey(*context->GetAttrs()->GetInt(0));
            return SetLaunch(context, 2, 512);
        });
    }
};

struct MindspeedStreamingAdd : TypedOpDef<Types> {
    explicit MindspeedStreamingAdd(const char* name) : TypedOpDef(name, {{ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("x", &Types::all);
        Required("y", &Types::all);
        for (const char* attribute : {"cores", "copy_elements", "buffers", "skew_bytes"}) Attr(attribute).Int();
        Result("z", &Types::all);
        Implement(LikeFirstInput, [](gert::TilingContext* context) {
            const auto attribute = [context](size_t index) { return *context->GetAttrs()->GetInt(index); };
            *context->GetTilingData<AddTiling>() = {InputShape(context, 0).GetShapeSize(), attribute(1), attribute(2),
                                                    attribute(3), InputType(context, 0) == kFloat16};
            return SetLaunch(context, attribute(0));
        });
    }
};

}  // namespace

OP_ADD(MindspeedBug);
OP_ADD(MindspeedStreamingAdd);

}  // namespace mindspeed_ops
