// MindspeedGdnBetaDecay and MindspeedGdnBetaDecayGrad: definitions, shape inference and tiling.
#include "../../op_kernel/linear_attention/gates/tiling.h"
#include "../common/mixed_types.h"
#include "../common/slices.h"
#include "../common/tiling.h"

namespace mindspeed_ops {
namespace {

// The forward has the first four inputs, and the first two outputs as beta and g.
enum Input : size_t { kB, kA, kALog, kDtBias, kG, kDbeta, kDg };
enum Output : size_t { kDb, kDa, kDaLog, kDdtBias };
constexpr size_t kSlicesAttribute = 0;

ge::graphStatus InferForward(gert::InferShapeContext* context) {
    const gert::Shape& b = *context->GetRequiredInputShape(kB);
    *context->GetOutputShape(kDb) = *context->GetOutputShape(kDa) = b;
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferBackward(gert::InferShapeContext* context) {
    const gert::Shape& b = *context->GetRequiredInputShape(kB);
    *context->GetOutputShape(kDaLog) = *context->GetOutputShape(kDdtBias) =
        gert::Shape({*context->GetAttrs()->GetInt(kSlicesAttribute), b.GetDim(1)});
    return InferForward(context);
}

// Adds what both directions allocate to `buffers`.
ge::graphStatus Finish(gert::TilingContext* context, BufferPlan& buffers, int64_t slices) {
    const int64_t tokens = InputShape(context, kB).GetDim(0);
    const int64_t heads = InputShape(context, kB).GetDim(1);
    if (heads < 1 || heads > kMaxMatrixCols || slices < 1) return ge::GRAPH_FAILED;
    const FloatType type = InputType(context, kB);
    buffers.Read(type).Read(type).Write(type).Tiles(1 + kSoftplusScratchTiles).Rows(kGateParameterRows);
    const bool sharesRows = heads % kBlockFloats == 0 && kRepeatFloats % heads == 0;
    const int64_t rowTokens = sharesRows ? std::gcd(kRepeatFloats / heads, tokens) : 1;
    GatesTiling& tiling = *context->GetTilingData<GatesTiling>();
    tiling.rows = tokens / rowTokens;
    tiling.cols = heads * rowTokens;
    tiling.heads = heads;
    tiling.rowTokens = static_cast<uint32_t>(rowTokens);
    tiling.tile = buffers.Tallest(std::min<int64_t>(tiling.cols, kNarrowCols), CeilDiv(tiling.rows, slices));
    tiling.type = type;
    tiling.aLogType = InputType(context, kALog);
    tiling.dtBiasType = InputType(context, kDtBias);
    return SetLaunch(context, slices);
}

ge::graphStatus TileForward(gert::TilingContext* context) {
    const Platform platform(context);
    const gert::Shape& b = InputShape(context, kB);
    return Finish(context, BufferPlan(platform).Write(kFloat32),
                  NormSlices(b.GetDim(0), b.GetDim(1), platform.vectorCores));
}

ge::graphStatus TileBackward(gert::TilingContext* context) {
    const FloatType type = InputType(context, kB);
    BufferPlan buffers{Platform(context)};
    buffers.Read(type).Read(kFloat32).Read(kFloat32).Write(type).Tiles(1).Rows(2);
    return Finish(context, buffers, *context->GetAttrs()->GetInt(kSlicesAttribute));
}

class GatesDef : public TypedOpDef<MixedTypes> {
protected:
    explicit GatesDef(const char* name) : TypedOpDef(name, MixedCombinations({ge::DT_INT32})) {
        Required("b", &MixedTypes::x);
        Required("a", &MixedTypes::x);
        Required("a_log", &MixedTypes::first);
        Required("dt_bias", &MixedTypes::second);
    }
};

struct MindspeedGdnBetaDecay : GatesDef {
    explicit MindspeedGdnBetaDecay(const char* name) : GatesDef(name) {
        Result("beta", &MixedTypes::x);
        Result("g", &MixedTypes::wide);
        Implement(InferForward, TileForward);
    }
};

struct MindspeedGdnBetaDecayGrad : GatesDef {
    explicit MindspeedGdnBetaDecayGrad(const char* name) : GatesDef(name) {
        Required("g", &MixedTypes::wide);
        Required("dbeta", &MixedTypes::x);
        Required("dg", &MixedTypes::wide);
        Attr("slices").Int();
        Result("db", &MixedTypes::x);
        Result("da", &MixedTypes::x);
        Result("da_log", &MixedTypes::wide);
        Result("ddt_bias", &MixedTypes::wide);
        Implement(InferBackward, TileBackward);
    }
};

}  // namespace

OP_ADD(MindspeedGdnBetaDecay);
OP_ADD(MindspeedGdnBetaDecayGrad);

}  // namespace mindspeed_ops
