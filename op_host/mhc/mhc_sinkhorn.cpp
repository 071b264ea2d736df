// MindspeedSinkhorn and MindspeedSinkhornGrad: definitions, shape inference and tiling.
#include "../../op_kernel/mhc/tiling.h"
#include "../common/mixed_types.h"
#include "../common/tiling.h"

namespace mindspeed_ops {
namespace {

enum Input : size_t { kMixes, kAlpha, kBias, kFirstGradient };
enum Attribute : size_t { kStreams, kIterations, kEps, kSlices };

ge::graphStatus InferForward(gert::InferShapeContext* context) {
    const int64_t tokens = context->GetRequiredInputShape(kMixes)->GetDim(0),
                  streams = *context->GetAttrs()->GetInt(kStreams);
    *context->GetOutputShape(0) = *context->GetOutputShape(1) = gert::Shape({tokens, streams});
    *context->GetOutputShape(2) = gert::Shape({tokens, streams, streams});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferBackward(gert::InferShapeContext* context) {
    for (size_t parameter : {kAlpha, kBias}) {
        *context->GetOutputShape(parameter) =
            gert::Shape({*context->GetAttrs()->GetInt(kSlices), context->GetRequiredInputShape(parameter)->GetDim(0)});
    }
    return InferLikeFirstInput(context);
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::RuntimeAttrs& attributes = *context->GetAttrs();
    const int64_t streams = *attributes.GetInt(kStreams), iterations = *attributes.GetInt(kIterations);
    const int64_t mixes = InputShape(context, kMixes).GetDim(1);
    if (streams < 1 || streams > kMaxStreams || mixes != (2 + streams) * streams || iterations < 1)
        return ge::GRAPH_FAILED;
    SinkhornTiling& tiling = *context->GetTilingData<SinkhornTiling>();
    tiling.tokens = InputShape(context, kMixes).GetDim(0);
    tiling.sinkhorn = {static_cast<uint32_t>(streams), static_cast<uint32_t>(mixes), iterations,
                       *attributes.GetFloat(kEps),     InputType(context, kAlpha),   InputType(context, kBias)};
    tiling.type = InputType(context, kMixes);
    for (size_t group = 0; group < 3; ++group)
        tiling.weightTypes[group] = backward ? InputType(context, kFirstGradient + group) : tiling.type;
    return SetLaunch(context, *attributes.GetInt(kSlices));
}

template <bool backward>
struct SinkhornDef : TypedOpDef<MixedTypes> {
    explicit SinkhornDef(const char* name) : TypedOpDef(name, MixedCombinations({ge::DT_INT32})) {
        Required("mixes", &MixedTypes::x);
        Required("alpha", &MixedTypes::first);
        Required("bias", &MixedTypes::second);
        for (const char* attribute : {"streams", "iterations"}) Attr(attribute).Int();
        Attr("eps").Float();
        Attr("slices").Int();
        if (backward) {
            for (const char* gradient : {"dpre", "dpost", "dcomb"}) Optional(gradient, &MixedTypes::x);
            Result("dmixes", &MixedTypes::x);
            for (const char* partials : {"dalpha", "dbias"}) Result(partials, &MixedTypes::wide);
        } else {
            for (const char* weights : {"pre", "post", "comb"}) Result(weights, &MixedTypes::x);
        }
        Implement(backward ? InferBackward : InferForward, Tiling<backward>);
    }
};

using MindspeedSinkhorn = SinkhornDef<false>;
using MindspeedSinkhornGrad = SinkhornDef<true>;

}  // namespace

OP_ADD(MindspeedSinkhorn);
OP_ADD(MindspeedSinkhornGrad);

}  // namespace mindspeed_ops
