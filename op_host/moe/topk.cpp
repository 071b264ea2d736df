// MindspeedTopkSoftmax, MindspeedBiasedTopk and their gradients: definitions, shape inference and tiling.
#include "../../op_kernel/common/layout.h"
#include "../../op_kernel/moe/router/tiling.h"
#include "../common/op_def.h"
#include "../common/row_tiles.h"
#include "../common/sort.h"

namespace mindspeed_ops {
namespace {

struct TopKTypes {
    ge::DataType logits;
    ge::DataType weights = ge::DT_FLOAT;
    ge::DataType ids = ge::DT_INT32;
};

// In a forward, k is the first attribute.
enum Attribute : size_t { kK, kRenormalize, kKeepPositions, kScore = kKeepPositions, kScale, kGroups, kKeptGroups };

template <bool hasPositions>
ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& logits = *context->GetRequiredInputShape(0);
    const gert::Shape chosen({logits.GetDim(0), *context->GetAttrs()->GetInt(kK)});
    *context->GetOutputShape(0) = *context->GetOutputShape(1) = chosen;
    if (hasPositions) *context->GetOutputShape(2) = ShapeIf(*context->GetAttrs()->GetBool(kKeepPositions), chosen);
    return ge::GRAPH_SUCCESS;
}

// The four tilings share this part.
class Router {
public:
    Router(gert::TilingContext* context, int64_t k, bool renormalize)
        : context_(context), platform_(context), experts_(InputShape(context, 0).GetDim(1)), k_(k) {
        plan_.tokens = InputShape(context, 0).GetDim(0);
        plan_.type = InputType(context, 0);
        plan_.renormalize = renormalize;
        plan_.choice.k = static_cast<uint32_t>(k);
    }

    int64_t Experts() const { return experts_; }
    bool Fits() const { return experts_ <= kMaxExperts && k_ >= 1 && k_ <= std::min<int64_t>(experts_, kMaxTopK); }
    ge::graphStatus Launch() const { return SetLaunch(context_, Cores()); }

    // `memberFloats` is what a token takes in the caller's own sort, of the groups' members.
    TopKTiling Forward(uint32_t pitch, uint32_t groups, uint32_t groupSize, uint32_t keptGroups,
                       uint32_t memberFloats) const {
        TopKTiling plan = plan_;
        ChoicePlan& choice = plan.choice;
        choice.groups = groups;
        choice.groupPitch = SortPitch(groups);
        choice.groupSize = groupSize;
        choice.keptGroups = keptGroups;
        choice.candidates = keptGroups * groupSize;
        choice.candidatePitch = SortPitch(choice.candidates);
        choice.sortFloats = std::max({choice.groupPitch, choice.candidatePitch, memberFloats});
        // An entry takes two floats, so the best of each run take more room than its scores once they are over half.
        choice.listFloats = choice.sortFloats * (std::max(choice.k, keptGroups) > kSortLength / 2 ? 2 : 1);

        // For each token: the logits' stream, floats and ranks; the sorts; their labels and tables; the buffers and
        // streams for the chosen experts; two RowValues; and the paddings' bits.
        const int64_t tables =
            groups > 1 ? choice.candidatePitch + memberFloats + choice.groupPitch + 4 * kSortLength : 0;
        const int64_t floats = pitch * (plan.type == kFloat32 ? 6 : 5) / 2 + 2 * choice.sortFloats + choice.listFloats +
                               choice.candidatePitch + tables + 8 * PitchOf(k_) + 2 * (1 + kBlockFloats) +
                               (pitch + 3 * choice.sortFloats) / 32;
        // The bias and the candidates' members take a row each, and some twenty buffers are rounded up to a repeat.
        const int64_t fixed =
            kMaxBitsFloats + kSelectScratchFloats + pitch + choice.candidatePitch + 24 * kRepeatFloats;
        const int64_t most = std::min<int64_t>({(platform_.bufferBytes / 4 - fixed) / floats, kMaxTileRows,
                                                kMaxRepeats * kSortLength / choice.sortFloats, kMaxTileCols / pitch});
        const int64_t share = std::max<int64_t>(CeilDiv(plan.tokens, Cores()), 1);
        // The maths takes far longer than the copies, so one tile in flight is enough.
        plan.tile = {static_cast<uint32_t>(CeilDiv(share, CeilDiv(share, most))), static_cast<uint32_t>(experts_),
                     pitch, 1};
        return plan;
    }

    TopKTiling Backward(bool readsLogits, int64_t tiles) const {
        TopKTiling plan = plan_;
        // Five buffers and streams for the chosen experts, and two RowValues.
        BufferPlan buffers(platform_);
        buffers.PerRow(5 * PitchOf(k_) + 2 * (1 + kBlockFloats)).Floats(3 * kBankSkewFloats);
        buffers.Read(readsLogits ? plan.type : kAbsent).Write(plan.type).Tiles(tiles);
        plan.tile = buffers.Tallest(experts_, CeilDiv(plan.tokens, Cores()));
        return plan;
    }

private:
    int64_t Cores() const { return CoresForRows(platform_, plan_.tokens, experts_); }

    gert::TilingContext* context_;
    Platform platform_;
    int64_t experts_;
    int64_t k_;
    TopKTiling plan_{};
};

Router ForwardRouter(gert::TilingContext* context) {
    return {context, *context->GetAttrs()->GetInt(kK), *context->GetAttrs()->GetBool(kRenormalize)};
}

Router BackwardRouter(gert::TilingContext* context) {
    return {context, InputShape(context, 1).GetDim(1), *context->GetAttrs()->GetBool(0)};
}

ge::graphStatus SoftmaxTiling(gert::TilingContext* context) {
    const Router router = ForwardRouter(context);
    const int64_t k = *context->GetAttrs()->GetInt(kK);
    const bool positions = *context->GetAttrs()->GetBool(kKeepPositions);
    if (!router.Fits() || (positions && InputShape(context, 0).GetDim(0) * k > INT32_MAX)) return ge::GRAPH_FAILED;
    // Going by the blocks' maxima pays once it leaves a quarter of the experts to sort.
    const uint32_t pitch = SortPitch(router.Experts());
    const uint32_t keptBlocks = SortPitch(std::max<int64_t>(k, 8) * kBlockFloats) / kBlockFloats;
    *context->GetTilingData<TopKSoftmaxTiling>() = {
        4 * keptBlocks * kBlockFloats <= pitch
            ? router.Forward(pitch, pitch / kBlockFloats, kBlockFloats, keptBlocks, 0)
            : router.Forward(pitch, 1, router.Experts(), 1, 0),
        positions ? kFloat32 : kAbsent};
    return router.Launch();
}

ge::graphStatus SoftmaxGradTiling(gert::TilingContext* context) {
    const Router router = BackwardRouter(context);
    if (!router.Fits()) return ge::GRAPH_FAILED;
    *context->GetTilingData<TopKTiling>() = router.Backward(!*context->GetAttrs()->GetBool(0), 2);
    return router.Launch();
}

ge::graphStatus BiasedTiling(gert::TilingContext* context) {
    const Router router = ForwardRouter(context);
    const auto integer = [context](Attribute attribute) { return *context->GetAttrs()->GetInt(attribute); };
    const bool grouped = integer(kKeptGroups) < integer(kGroups);
    const int64_t groups = grouped ? integer(kGroups) : 1, kept = grouped ? integer(kKeptGroups) : 1;
    if (!router.Fits() || groups > kMaxExpertGroups) return ge::GRAPH_FAILED;
    const int64_t size = router.Experts() / groups;
    const uint32_t memberPitch = SortPitch(size), pitch = grouped ? PitchOf(router.Experts()) : memberPitch;
    *context->GetTilingData<BiasedTopKTiling>() = {
        router.Forward(pitch, groups, size, kept, grouped ? groups * memberPitch : 0),
        static_cast<RouterScore>(integer(kScore)), InputType(context, 1), memberPitch,
        *context->GetAttrs()->GetFloat(kScale)};
    return router.Launch();
}

ge::graphStatus BiasedGradTiling(gert::TilingContext* context) {
    const Router router = BackwardRouter(context);
    if (!router.Fits()) return ge::GRAPH_FAILED;
    const auto score = static_cast<RouterScore>(*context->GetAttrs()->GetInt(1));
    *context->GetTilingData<BiasedTopKTiling>() = {
        router.Backward(true, 2 + (score == kSqrtSoftplusScore ? kSoftplusScratchTiles : 1)), score, kAbsent, 0,
        *context->GetAttrs()->GetFloat(2)};
    return router.Launch();
}

template <bool biased, bool backward>
struct RouterDef : TypedOpDef<TopKTypes> {
    explicit RouterDef(const char* name) : TypedOpDef(name, {{ge::DT_BF16}, {ge::DT_FLOAT16}, {ge::DT_FLOAT}}) {
        Required("logits", &TopKTypes::logits);
        if (backward) {
            Required("weights", &TopKTypes::weights);
            Required("ids", &TopKTypes::ids);
            Required("dweights", &TopKTypes::weights);
        } else {
            if (biased) Optional("bias", &TopKTypes::weights);
            Attr("k").Int();
        }
        Attr("renormalize").Bool();
        if (biased) {
            Attr("score").Int();
            Attr("scale").Float();
        }
        if (backward) {
            Result("dlogits", &TopKTypes::logits);
            Implement(InferLikeFirstInput, biased ? BiasedGradTiling : SoftmaxGradTiling);
            return;
        }
        Result("weights", &TopKTypes::weights);
        Result("ids", &TopKTypes::ids);
        if (biased) {
            for (const char* attribute : {"n_group", "topk_group"}) Attr(attribute).Int();
        } else {
            Attr("keep_positions").Bool();
            Result("positions", &TopKTypes::ids);
        }
        Implement(InferShape<!biased>, biased ? BiasedTiling : SoftmaxTiling);
    }
};

using MindspeedTopkSoftmax = RouterDef<false, false>;
using MindspeedTopkSoftmaxGrad = RouterDef<false, true>;
using MindspeedBiasedTopk = RouterDef<true, false>;
using MindspeedBiasedTopkGrad = RouterDef<true, true>;

}  // namespace

OP_ADD(MindspeedTopkSoftmax);
OP_ADD(MindspeedTopkSoftmaxGrad);
OP_ADD(MindspeedBiasedTopk);
OP_ADD(MindspeedBiasedTopkGrad);

}  // namespace mindspeed_ops
