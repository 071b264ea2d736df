// MindspeedMhcPost and MindspeedMhcPostGrad: definitions, shape inference and tiling.
#include "../../op_kernel/mhc/tiling.h"
#include "../common/op_def.h"
#include "../common/row_tiles.h"
#include "mhc_strips.h"

namespace mindspeed_ops {
namespace {

struct PostTypes {
    ge::DataType x;
    ge::DataType wide = ge::DT_FLOAT;
};

constexpr size_t kForwardRes = 2;
enum BackwardInput : size_t { kDy, kH, kX, kRes, kPost };
enum BackwardOutput : size_t { kDx, kDh, kDres, kDpost };

ge::graphStatus InferBackward(gert::InferShapeContext* context) {
    const gert::Shape& dy = *context->GetRequiredInputShape(kDy);
    const int64_t tokens = dy.GetDim(0), streams = dy.GetDim(1);
    *context->GetOutputShape(kDx) = ShapeIf(HasInput(context, kRes), dy);
    *context->GetOutputShape(kDh) = ShapeIf(HasInput(context, kPost), *context->GetRequiredInputShape(kH));
    *context->GetOutputShape(kDres) = ShapeIf(HasInput(context, kRes), gert::Shape({tokens, streams, streams}));
    *context->GetOutputShape(kDpost) = gert::Shape({tokens, streams});
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const gert::Shape& x = InputShape(context, 0);
    const int64_t tokens = x.GetDim(0), streams = x.GetDim(1), hidden = x.GetDim(2);
    if (streams < 1 || streams > kMaxStreams || hidden < 1 || hidden > kMaxMatrixCols) return ge::GRAPH_FAILED;
    const FloatType type = InputType(context, 0);
    const bool hasRes = InputType(context, backward ? size_t{kRes} : kForwardRes) != kAbsent;
    const bool hasPost = !backward || InputType(context, kPost) != kAbsent;

    // The tiles have two heights, which BufferPlan cannot describe. A row that is read also has a float copy.
    const int64_t elementBytes = type == kFloat32 ? 4 : 2, rowsRead = 1 + streams * (1 + (backward && hasRes));
    const int64_t colBytes = rowsRead * (elementBytes + 4) + (backward ? 3 : 2) * elementBytes + 4;
    const int64_t fixedBytes = ((1 + streams) * streams + 4) * kRepeatFloats * 4;
    const TileShape tile = StripOfStreams(streams, hidden, (platform.bufferBytes - fixedBytes) / colBytes, 1);
    *context->GetTilingData<MhcPostTiling>() = {tokens, hidden, tile, type, hasRes, hasPost};
    return SetLaunch(context, CoresForRows(platform, tokens, streams * hidden));
}

struct PostDef : TypedOpDef<PostTypes> {
    explicit PostDef(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {}
};

struct MindspeedMhcPost : PostDef {
    explicit MindspeedMhcPost(const char* name) : PostDef(name) {
        for (const char* tensor : {"x", "h_out"}) Required(tensor, &PostTypes::x);
        Optional("h_res", &PostTypes::wide);
        Required("h_post", &PostTypes::wide);
        Result("y", &PostTypes::x);
        Implement(InferLikeFirstInput, Tiling<false>);
    }
};

struct MindspeedMhcPostGrad : PostDef {
    explicit MindspeedMhcPostGrad(const char* name) : PostDef(name) {
        for (const char* tensor : {"dy", "h_out"}) Required(tensor, &PostTypes::x);
        Optional("x", &PostTypes::x);
        for (const char* tensor : {"h_res", "h_post"}) Optional(tensor, &PostTypes::wide);
        for (const char* tensor : {"dx", "dh_out"}) Result(tensor, &PostTypes::x);
        for (const char* tensor : {"dh_res", "dh_post"}) Result(tensor, &PostTypes::wide);
        Implement(InferBackward, Tiling<true>);
    }
};

}  // namespace

OP_ADD(MindspeedMhcPost);
OP_ADD(MindspeedMhcPostGrad);

}  // namespace mindspeed_ops
