// MindspeedTopkSoftmax and its gradient: definitions, shape inference and tiling.
#include "../op_kernel/common/select_layout.h"
#include "../op_kernel/topk/tiling.h"
#include "common/op_def.h"
#include "common/row_tiles.h"

namespace mindspeed_ops {
namespace {

struct TopKTypes {
    ge::DataType logits;
    ge::DataType weights = ge::DT_FLOAT;
    ge::DataType ids = ge::DT_INT32;
};

std::vector<TopKTypes> Combinations() {
    return {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}};
}

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& logits = *context->GetRequiredInputShape(0);
    const gert::Shape chosen({logits.GetDim(0), *context->GetAttrs()->GetInt(0)});
    *context->GetOutputShape(0) = *context->GetOutputShape(1) = chosen;
    *context->GetOutputShape(2) = ShapeIf(*context->GetAttrs()->GetBool(2), chosen);
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const int64_t tokens = InputShape(context, 0).GetDim(0), experts = InputShape(context, 0).GetDim(1);
    const int64_t k = backward ? InputShape(context, 1).GetDim(1) : *context->GetAttrs()->GetInt(0);
    if (experts > kMaxExperts || k < 1 || k > std::min<int64_t>(experts, kMaxTopK)) return ge::GRAPH_FAILED;
    const FloatType type = InputType(context, 0);
    const bool renormalize = *context->GetAttrs()->GetBool(backward ? 0 : 1);
    const bool positions = !backward && *context->GetAttrs()->GetBool(2);
    if (positions && tokens * k > INT32_MAX) return ge::GRAPH_FAILED;

    const int64_t cores = CoresForRows(platform, tokens, experts);
    // Up to six buffers and streams for the chosen experts, and two RowValues.
    BufferPlan buffers =
        BufferPlan(platform).PerRow(6 * PitchOf(k) + 2 * (1 + kBlockFloats)).Floats(3 * kBankSkewFloats);
    TileShape tile;
    if (backward) {
        tile = buffers.Read(renormalize ? kAbsent : type).Write(type).Tiles(2).Tallest(experts, CeilDiv(tokens, cores));
    } else {
        int64_t pitch = kSortLength;
        while (pitch < experts) pitch *= 2;
        const int64_t sortable = 255 * kSortLength / pitch;
        buffers.Read(type).Tiles(5).Floats(kMaxBitsFloats + kSelectScratchFloats);
        tile = buffers.Tallest(pitch, std::min(CeilDiv(tokens, cores), sortable));
        tile.cols = static_cast<uint32_t>(experts);
    }
    *context->GetTilingData<TopKTiling>() = {
        tokens, tile, type, static_cast<uint32_t>(k), renormalize, positions ? kFloat32 : kAbsent};
    return SetLaunch(context, cores);
}

struct MindspeedTopkSoftmax : TypedOpDef<TopKTypes> {
    explicit MindspeedTopkSoftmax(const char* name) : TypedOpDef(name, Combinations()) {
        Required("logits", &TopKTypes::logits);
        Attr("k").Int();
        for (const char* attribute : {"renormalize", "keep_positions"}) Attr(attribute).Bool();
        Result("weights", &TopKTypes::weights);
        for (const char* output : {"ids", "positions"}) Result(output, &TopKTypes::ids);
        Implement(InferShape, Tiling<false>);
    }
};

struct MindspeedTopkSoftmaxGrad : TypedOpDef<TopKTypes> {
    explicit MindspeedTopkSoftmaxGrad(const char* name) : TypedOpDef(name, Combinations()) {
        Required("logits", &TopKTypes::logits);
        Required("weights", &TopKTypes::weights);
        Required("ids", &TopKTypes::ids);
        Required("dweights", &TopKTypes::weights);
        Attr("renormalize").Bool();
        Result("dlogits", &TopKTypes::logits);
        Implement(InferLikeFirstInput, Tiling<true>);
    }
};

}  // namespace

OP_ADD(MindspeedTopkSoftmax);
OP_ADD(MindspeedTopkSoftmaxGrad);

}  // namespace mindspeed_ops
