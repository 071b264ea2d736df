// MindspeedSlotSort, MindspeedTokenPermute, and MindspeedRouteRows and MindspeedTokenUnpermute with their gradients:
// definitions, shape inference and tiling.
#include "../common/id_list.h"
#include "../common/op_def.h"
#include "../common/slices.h"
#include "routes.h"
#include "slot_chunks.h"

namespace mindspeed_ops {
namespace {

struct PermuteTypes {
    ge::DataType x;
    ge::DataType probs = x;
    ge::DataType id = ge::DT_INT32;
    ge::DataType keys = ge::DT_FLOAT;
};

template <typename Context>
int64_t IntAttribute(const Context* context, size_t index) {
    return *context->GetAttrs()->GetInt(index);
}

bool Fits(const ChunkLayout& layout) {
    return layout.slots <= kMaxSlots && layout.pitch <= kMaxChunkPitch && layout.binnedExperts <= kMaxCountedExperts;
}

namespace sort {

enum Attribute : size_t { kChunks, kExperts, kDigit };

template <typename Context>
ChunkLayout LayoutOf(const Context* context, const gert::Shape& ids) {
    return LayOutChunks(ids.GetShapeSize(), IntAttribute(context, kChunks), IntAttribute(context, kExperts));
}

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const ChunkLayout layout = LayoutOf(context, *context->GetRequiredInputShape(0));
    *context->GetOutputShape(0) = gert::Shape({layout.chunks, layout.width});
    *context->GetOutputShape(1) = gert::Shape({layout.chunks});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const ChunkLayout layout = LayoutOf(context, InputShape(context, 0));
    if (!Fits(layout)) return ge::GRAPH_FAILED;
    const int64_t experts = IntAttribute(context, kExperts);
    *context->GetTilingData<SlotSortTiling>() = {layout, static_cast<uint32_t>(IdBytes(context, 0)),
                                                 static_cast<float>(experts < 0 ? kNoExpert : experts),
                                                 static_cast<int32_t>(IntAttribute(context, kDigit))};
    return SetLaunch(context, std::min(layout.chunks, Platform(context).vectorCores));
}

struct Def : TypedOpDef<PermuteTypes> {
    explicit Def(const char* name) : TypedOpDef(name, {{ge::DT_FLOAT}, {ge::DT_FLOAT, ge::DT_FLOAT, ge::DT_INT64}}) {
        Required("ids", &PermuteTypes::id);
        Optional("gate", &PermuteTypes::keys);
        for (const char* attribute : {"chunk_count", "experts", "digit"}) Attr(attribute).Int();
        for (const char* output : {"chunks", "unbinned"}) Result(output, &PermuteTypes::keys);
        Implement(InferShape, Tiling);
    }
};

}  // namespace sort

namespace permute {

enum Attribute : size_t { kK, kKeptRows, kExperts };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& tokens = *context->GetRequiredInputShape(0);
    *context->GetOutputShape(0) = gert::Shape({IntAttribute(context, kKeptRows), tokens.GetDim(1)});
    *context->GetOutputShape(1) = gert::Shape({tokens.GetDim(0), IntAttribute(context, kK)});
    *context->GetOutputShape(2) = *context->GetOutputShape(1);
    *context->GetOutputShape(3) = gert::Shape({std::max<int64_t>(IntAttribute(context, kExperts), 0)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const int64_t tokens = InputShape(context, 0).GetDim(0), experts = IntAttribute(context, kExperts);
    PermuteTiling& tiling = *context->GetTilingData<PermuteTiling>();
    tiling.k = IntAttribute(context, kK);
    tiling.cols = InputShape(context, 0).GetDim(1);
    tiling.keptRows = IntAttribute(context, kKeptRows);
    tiling.layout = LayOutChunks(tokens * tiling.k, InputShape(context, 1).GetDim(0), experts);
    tiling.type = InputType(context, 0);
    tiling.countedExperts = static_cast<uint32_t>(std::max<int64_t>(experts, 0));
    tiling.isDigitPass = context->GetOptionalInputShape(2) != nullptr;
    tiling.hasDigitRows = context->GetOptionalInputShape(3) != nullptr;
    if (!Fits(tiling.layout) || tiling.cols > kMaxMatrixCols) return ge::GRAPH_FAILED;
    const uint32_t elements = kTokenTileBytes / (tiling.type == kFloat32 ? 4 : 2);
    const auto strip = static_cast<uint32_t>(StripWidth(tiling.cols, elements));
    tiling.tile = {elements / PitchOf(strip), strip, PitchOf(strip), 2};
    return SetLaunch(context, std::min(tiling.layout.chunks, Platform(context).vectorCores));
}

struct Def : TypedOpDef<PermuteTypes> {
    explicit Def(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("tokens", &PermuteTypes::x);
        Required("chunks", &PermuteTypes::keys);
        Optional("gate", &PermuteTypes::keys);
        Optional("digit_rows", &PermuteTypes::id);
        for (const char* attribute : {"k", "kept_rows", "experts"}) Attr(attribute).Int();
        Result("permuted", &PermuteTypes::x);
        for (const char* output : {"rows", "sources", "counts"}) Result(output, &PermuteTypes::id);
        Implement(InferShape, Tiling);
    }
};

}  // namespace permute

namespace route {

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& slots = *context->GetRequiredInputShape(0);
    *context->GetOutputShape(0) = slots;
    *context->GetOutputShape(1) = *context->GetOutputShape(2) = gert::Shape({slots.GetShapeSize()});
    *context->GetOutputShape(3) = gert::Shape({IntAttribute(context, 0)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::Shape& slots = InputShape(context, 0);
    const ChunkLayout layout =
        LayOutChunks(slots.GetShapeSize(), InputShape(context, 1).GetDim(0), IntAttribute(context, 0));
    if (!Fits(layout)) return ge::GRAPH_FAILED;
    *context->GetTilingData<RouteTiling>() = {layout, slots.GetDim(1), InputType(context, 0)};
    return SetLaunch(context, std::min(layout.chunks, Platform(context).vectorCores));
}

struct Def : TypedOpDef<PermuteTypes> {
    explicit Def(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("weights", &PermuteTypes::probs);
        Required("chunks", &PermuteTypes::keys);
        Attr("experts").Int();
        for (const char* output : {"sources", "row_tokens"}) Result(output, &PermuteTypes::id);
        Result("row_weights", &PermuteTypes::keys);
        Result("counts", &PermuteTypes::id);
        Implement(InferShape, Tiling);
    }
};

ge::graphStatus GradTiling(gert::TilingContext* context) {
    const int64_t slots = InputShape(context, 0).GetShapeSize();
    *context->GetTilingData<RouteGradTiling>() = {slots, InputShape(context, 1).GetDim(1), OutputType(context, 0)};
    return SetLaunch(context, NormSlices(slots, kRepeatFloats, Platform(context).vectorCores));
}

struct GradDef : TypedOpDef<PermuteTypes> {
    explicit GradDef(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("sources", &PermuteTypes::id);
        Required("partials", &PermuteTypes::keys);
        Result("dweights", &PermuteTypes::probs);
        Implement(InferLikeFirstInput, GradTiling);
    }
};

}  // namespace route

namespace unpermute {

// The first is the permuted matrix in the forward, and dy in the backward.
enum Input : size_t { kMatrix, kRows, kProbs, kPermuted };

template <bool backward>
ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& slots = *context->GetRequiredInputShape(kRows);
    const int64_t cols = context->GetRequiredInputShape(kMatrix)->GetDim(1);
    *context->GetOutputShape(0) = gert::Shape({backward ? IntAttribute(context, 0) : slots.GetDim(0), cols});
    if (backward) *context->GetOutputShape(1) = ShapeIf(HasInput(context, kPermuted), slots);
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    // Each row is a copy of its own, and two tiles' copies should fit the pipe's queue.
    constexpr int64_t kMostRows = 8;
    const Platform platform(context);
    UnpermuteTiling& tiling = *context->GetTilingData<UnpermuteTiling>();
    tiling.tokens = InputShape(context, kRows).GetDim(0);
    tiling.k = InputShape(context, kRows).GetDim(1);
    tiling.cols = InputShape(context, kMatrix).GetDim(1);
    tiling.rows = backward ? IntAttribute(context, 0) : InputShape(context, kMatrix).GetDim(0);
    tiling.idBytes = IdBytes(context, kRows);
    tiling.type = InputType(context, kMatrix);
    tiling.probsType = InputType(context, kProbs);
    tiling.dprobsType = backward && InputType(context, kPermuted) != kAbsent ? tiling.probsType : kAbsent;
    if (tiling.cols > kMaxMatrixCols) return ge::GRAPH_FAILED;

    const int64_t slots = tiling.tokens * tiling.k;
    const int64_t strip = StripForTokens(platform, backward ? slots : tiling.tokens, tiling.cols);
    // Two rows of floats, and a stream of single rows for the result. The backward has one for dy too, and the dots.
    const int64_t streamRows = tiling.type == kFloat32 ? 2 : 1;
    BufferPlan buffers(platform);
    buffers.Read(tiling.type).Rows(2 + streamRows).Floats(2 * kBankSkewFloats + kRouteFloats);
    if (backward) buffers.Rows(streamRows).Floats(kFoldFloats + 3 * kRouteWindow);
    tiling.tile = buffers.Tallest(strip, kMostRows);
    const int64_t units = backward ? slots : tiling.tokens * CeilDiv(tiling.cols, strip);
    return SetLaunch(context, NormSlices(units, backward ? tiling.cols : tiling.k * strip, platform.vectorCores));
}

template <bool backward>
struct Def : TypedOpDef<PermuteTypes> {
    explicit Def(const char* name) : TypedOpDef(name, Combinations()) {
        Required(backward ? "dy" : "permuted", &PermuteTypes::x);
        Required("rows", &PermuteTypes::id);
        Optional("probs", &PermuteTypes::probs);
        if (backward) Optional("permuted", &PermuteTypes::x);
        if (backward) Attr("row_count").Int();
        Result(backward ? "dpermuted" : "y", &PermuteTypes::x);
        if (backward) Result("dprobs", &PermuteTypes::probs);
        Implement(InferShape<backward>, Tiling<backward>);
    }

    static std::vector<PermuteTypes> Combinations() {
        std::vector<PermuteTypes> all;
        for (ge::DataType id : {ge::DT_INT32, ge::DT_INT64}) {
            for (ge::DataType x : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) {
                all.push_back({x, x, id});
                if (x != ge::DT_FLOAT) all.push_back({x, ge::DT_FLOAT, id});
            }
        }
        return all;
    }
};

}  // namespace unpermute

using MindspeedSlotSort = sort::Def;
using MindspeedTokenPermute = permute::Def;
using MindspeedRouteRows = route::Def;
using MindspeedRouteRowsGrad = route::GradDef;
using MindspeedTokenUnpermute = unpermute::Def<false>;
using MindspeedTokenUnpermuteGrad = unpermute::Def<true>;

}  // namespace

OP_ADD(MindspeedSlotSort);
OP_ADD(MindspeedTokenPermute);
OP_ADD(MindspeedRouteRows);
OP_ADD(MindspeedRouteRowsGrad);
OP_ADD(MindspeedTokenUnpermute);
OP_ADD(MindspeedTokenUnpermuteGrad);

}  // namespace mindspeed_ops
