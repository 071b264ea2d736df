// MindspeedRope and MindspeedRopeGrad: definitions, shape inference and tiling.
#include "../../op_kernel/rotary/rope_tiling.h"
#include "../common/op_def.h"
#include "../common/slices.h"
#include "../common/tiling.h"

namespace mindspeed_ops {
namespace {

struct RopeTypes {
    ge::DataType x;
    ge::DataType table;
};

// Both operators start with these. cos and sin are [B, S, pairs].
enum SharedInput : size_t { kX, kCos, kSin, kSharedInputs };

int64_t PairsOf(const gert::TilingContext* context) {
    return InputShape(context, kCos).GetDim(2);
}

RopeTiling& ReadCall(gert::TilingContext* context, int64_t heads, int64_t width, bool keeps) {
    const gert::Shape& cos = InputShape(context, kCos);
    RopeTiling& tiling = *context->GetTilingData<RopeTiling>();
    tiling = RopeTiling{};
    tiling.tokens = cos.GetDim(0) * cos.GetDim(1);
    tiling.heads = heads;
    tiling.width = width;
    tiling.xType = InputType(context, kX);
    tiling.tableType = InputType(context, kCos);
    tiling.keptType = keeps ? tiling.xType : kAbsent;
    return tiling;
}

// Adds what RopeBase allocates to `buffers`, and settles the tiles and the cores. `bandBuffers` counts the caller's
// buffers that have a row of rotary channels for each token of a band.
ge::graphStatus Finish(gert::TilingContext* context, RopeTiling& tiling, BufferPlan& buffers, int64_t bandBuffers) {
    const int64_t pairs = PairsOf(context);
    if (pairs < 1 || pairs > kMaxRopePairs || tiling.heads < 0 || tiling.width < 2 * pairs ||
        tiling.width > kMaxMatrixCols) {
        return ge::GRAPH_FAILED;
    }
    const int64_t heads = std::max<int64_t>(tiling.heads, 1);
    const int64_t cores = NormSlices(tiling.tokens, heads * 2 * pairs, Platform(context).vectorCores);
    const uint32_t pitch = 2 * PitchOf(pairs);
    // A band has enough tokens that the short copies of cos and sin cost little beside those of x.
    const int64_t bandFloats = heads < 4 ? 2048 : 1024;
    const int64_t band = std::clamp<int64_t>(bandFloats / pitch, 1, CeilDiv(tiling.tokens, cores));
    tiling.table = {static_cast<uint32_t>(band), static_cast<uint32_t>(pairs), pitch / 2, 1};

    buffers.Read(tiling.xType).Write(tiling.xType).Tiles(3).Floats((5 + bandBuffers) * band * pitch + kPitchMultiple);
    // Whole tokens if they fit. One Gather takes a tile.
    int64_t rows = buffers.Tallest(pitch, std::min<int64_t>(band * heads, kMaxTileCols / pitch)).rows;
    if (rows == 0) return ge::GRAPH_FAILED;
    rows = rows >= heads ? rows / heads * heads : CeilDiv(heads, CeilDiv(heads, rows));
    tiling.tile = buffers.Tallest(pitch, rows);
    tiling.tile.cols = static_cast<uint32_t>(2 * pairs);
    return SetLaunch(context, cores);
}

namespace forward {

// x runs from the first rotary channel of the first head to the last of the last. Heads start `stride` apart.
enum Attribute : size_t { kHeads, kStride, kKeep };
enum Output : size_t { kXOut, kKept };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& cos = *context->GetRequiredInputShape(kCos);
    const gert::Shape kept({cos.GetDim(0), cos.GetDim(1), *context->GetAttrs()->GetInt(kHeads), 2 * cos.GetDim(2)});
    *context->GetOutputShape(kXOut) = *context->GetRequiredInputShape(kX);
    *context->GetOutputShape(kKept) = ShapeIf(*context->GetAttrs()->GetBool(kKeep), kept);
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::RuntimeAttrs& attributes = *context->GetAttrs();
    RopeTiling& tiling =
        ReadCall(context, *attributes.GetInt(kHeads), *attributes.GetInt(kStride), *attributes.GetBool(kKeep));
    const int64_t reach = (tiling.tokens * tiling.heads - 1) * tiling.width + 2 * PairsOf(context);
    if (reach != InputShape(context, kX).GetShapeSize()) return ge::GRAPH_FAILED;
    return Finish(context, tiling, BufferPlan(Platform(context)).Write(tiling.keptType), 0);
}

}  // namespace forward

namespace backward {

enum Input : size_t { kKept = kSharedInputs };
enum Output : size_t { kDx, kDcos, kDsin };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(kDx) = *context->GetRequiredInputShape(kX);
    *context->GetOutputShape(kDcos) = *context->GetOutputShape(kDsin) =
        ShapeIf(HasInput(context, kKept), *context->GetRequiredInputShape(kCos));
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::Shape& dy = InputShape(context, kX);
    const bool keeps = context->GetOptionalInputShape(kKept) != nullptr;
    RopeTiling& tiling = ReadCall(context, dy.GetDim(2), dy.GetDim(3), keeps);
    tiling.first = tiling.width - 2 * PairsOf(context);
    BufferPlan buffers{Platform(context)};
    if (tiling.first > 0) {
        const int64_t capacity = kRopePingPongBytes / (tiling.xType == kFloat32 ? 4 : 2);
        const int64_t cols = std::min(tiling.first, capacity);
        tiling.rest = {static_cast<uint32_t>(capacity / PitchOf(cols)), static_cast<uint32_t>(cols), PitchOf(cols), 1};
        buffers.Floats(2 * kRopePingPongBytes / sizeof(float));
    }
    buffers.Read(tiling.keptType).Tiles(keeps);
    return Finish(context, tiling, buffers, keeps ? 4 : 0);
}

}  // namespace backward

class RopeDef : public TypedOpDef<RopeTypes> {
protected:
    RopeDef(const char* name, const char* first)
        : TypedOpDef(name, {{ge::DT_BF16, ge::DT_BF16},
                            {ge::DT_BF16, ge::DT_FLOAT},
                            {ge::DT_FLOAT16, ge::DT_FLOAT16},
                            {ge::DT_FLOAT16, ge::DT_FLOAT},
                            {ge::DT_FLOAT, ge::DT_FLOAT}}) {
        Required(first, &RopeTypes::x);
        Required("cos_half", &RopeTypes::table);
        Required("sin_half", &RopeTypes::table);
    }
};

struct MindspeedRope : RopeDef {
    explicit MindspeedRope(const char* name) : RopeDef(name, "x") {
        Attr("heads").Int();
        Attr("stride").Int();
        Attr("keep").Bool();
        Result("x", &RopeTypes::x);
        Result("kept", &RopeTypes::x);
        Implement(forward::InferShape, forward::Tiling);
    }
};

struct MindspeedRopeGrad : RopeDef {
    explicit MindspeedRopeGrad(const char* name) : RopeDef(name, "dy") {
        Optional("kept", &RopeTypes::x);
        Result("dx", &RopeTypes::x);
        Result("dcos", &RopeTypes::table);
        Result("dsin", &RopeTypes::table);
        Implement(backward::InferShape, backward::Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedRope);
OP_ADD(MindspeedRopeGrad);

}  // namespace mindspeed_ops
