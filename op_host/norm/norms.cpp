// MindspeedNorm and MindspeedNormGrad: definitions, shape inference and tiling.
#include "../../op_kernel/norm/tiling.h"
#include "../common/op_def.h"
#include "../common/slices.h"
#include "../common/tiling.h"

namespace mindspeed_ops {
namespace {

struct NormTypes {
    ge::DataType x;
    ge::DataType residual;
    ge::DataType sum;
    ge::DataType weight;
    ge::DataType y;
    ge::DataType statistic = ge::DT_FLOAT;
};

std::vector<NormTypes> Combinations() {
    constexpr ge::DataType wide = ge::DT_FLOAT;
    std::vector<NormTypes> all;
    for (ge::DataType x : {ge::DT_BF16, ge::DT_FLOAT16}) {
        for (ge::DataType weight : {x, wide}) {
            all.push_back({x, x, x, weight, x});
            all.push_back({x, x, wide, weight, x});
            all.push_back({x, wide, wide, weight, x});
        }
        all.push_back({x, x, x, x, wide});
        all.push_back({x, x, x, x, x == ge::DT_BF16 ? ge::DT_FLOAT16 : ge::DT_BF16});
        all.push_back({wide, wide, wide, wide, x});
    }
    all.push_back({wide, wide, wide, wide, wide});
    return all;
}

// Both operators list these inputs together, in this order.
enum SharedInput : size_t { kResidual, kGate, kWeight, kBias };
enum SharedAttribute : size_t { kMean, kSiluGate };

NormTiling& ReadCall(gert::TilingContext* context, size_t x, size_t first) {
    NormTiling& tiling = *context->GetTilingData<NormTiling>();
    tiling = NormTiling{};
    tiling.rows = InputShape(context, x).GetDim(0);
    tiling.cols = InputShape(context, x).GetDim(1);
    const bool mean = *context->GetAttrs()->GetBool(kMean) && tiling.cols > 0;
    tiling.squareScale = mean ? 1.0f / static_cast<float>(tiling.cols) : 1.0f;
    tiling.siluGate = *context->GetAttrs()->GetBool(kSiluGate);
    tiling.xType = InputType(context, x);
    tiling.residualType = InputType(context, first + kResidual);
    tiling.gateType = InputType(context, first + kGate);
    tiling.weightType = InputType(context, first + kWeight);
    tiling.biasType = InputType(context, first + kBias);
    return tiling;
}

// NormBase allocates these buffers. Its per-row floats are dots, rstd, rstd's blocks and two streams.
BufferPlan SharedBuffers(const Platform& platform, const NormTiling& tiling) {
    BufferPlan buffers(platform);
    buffers.Read(tiling.xType).Read(tiling.residualType).Read(tiling.gateType);
    // Its five tiles at most, and the gap among them, each end on a whole round of the bank groups.
    buffers.Floats(7 * kBankSkewFloats);
    return buffers.Tiles(2).Rows(tiling.weightType != kAbsent).RowDots().PerRow(4 + kBlockFloats);
}

void ChooseTile(NormTiling& tiling, const BufferPlan& buffers, int64_t slices) {
    tiling.tile = buffers.Tallest(tiling.cols, CeilDiv(tiling.rows, slices));
    // A row of no columns still has an rstd, which the first pass writes.
    tiling.twoPass = tiling.tile.rows == 0 || tiling.cols == 0;
    if (tiling.twoPass) tiling.tile = buffers.Widest();
}

namespace forward {

enum Input : size_t { kX, kFirstShared };
enum Attribute : size_t { kEpsilon = 2, kKeepSum, kRoundSum };
enum Output : size_t { kY, kRstd, kSum };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& x = *context->GetRequiredInputShape(kX);
    *context->GetOutputShape(kY) = x;
    *context->GetOutputShape(kRstd) = gert::Shape({x.GetDim(0)});
    *context->GetOutputShape(kSum) = ShapeIf(*context->GetAttrs()->GetBool(kKeepSum), x);
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const gert::RuntimeAttrs& attributes = *context->GetAttrs();
    NormTiling& tiling = ReadCall(context, kX, kFirstShared);
    tiling.epsilon = *attributes.GetFloat(kEpsilon);
    tiling.roundSum = *attributes.GetBool(kRoundSum);
    tiling.yType = OutputType(context, kY);
    tiling.sumType = OutputType(context, kSum, *attributes.GetBool(kKeepSum));

    BufferPlan buffers = SharedBuffers(platform, tiling);
    buffers.Write(tiling.yType)
        .Write(tiling.sumType)
        .Tiles(tiling.gateType != kAbsent)
        .Rows(tiling.biasType != kAbsent);
    const int64_t slices = NormSlices(tiling.rows, tiling.cols, platform.vectorCores);
    ChooseTile(tiling, buffers, slices);
    return SetLaunch(context, slices);
}

}  // namespace forward

namespace backward {

enum Input : size_t { kDy, kX, kRstd, kFirstShared, kDsum = kFirstShared + 4 };
enum Attribute : size_t { kXIsNormalised = 2, kSplitResidual, kSlices };
enum Output : size_t { kDx, kDresidual, kDgate, kDweight, kDbias };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& x = *context->GetRequiredInputShape(kX);
    const gert::Shape partials({*context->GetAttrs()->GetInt(kSlices), x.GetDim(1)});
    *context->GetOutputShape(kDx) = x;
    *context->GetOutputShape(kDresidual) = ShapeIf(*context->GetAttrs()->GetBool(kSplitResidual), x);
    *context->GetOutputShape(kDgate) = ShapeIf(HasInput(context, kFirstShared + kGate), x);
    *context->GetOutputShape(kDweight) = ShapeIf(HasInput(context, kFirstShared + kWeight), partials);
    *context->GetOutputShape(kDbias) = ShapeIf(HasInput(context, kFirstShared + kBias), partials);
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::RuntimeAttrs& attributes = *context->GetAttrs();
    const int64_t slices = *attributes.GetInt(kSlices);
    if (slices < 1) return ge::GRAPH_FAILED;
    NormTiling& tiling = ReadCall(context, kX, kFirstShared);
    tiling.xIsNormalised = *attributes.GetBool(kXIsNormalised);
    tiling.yType = InputType(context, kDy);
    tiling.sumType = InputType(context, kDsum);
    tiling.dresidualType = OutputType(context, kDresidual, *attributes.GetBool(kSplitResidual));

    const bool gated = tiling.gateType != kAbsent;
    BufferPlan buffers = SharedBuffers(Platform(context), tiling);
    buffers.Read(tiling.yType).Read(tiling.sumType);
    buffers.Write(tiling.xType).Write(tiling.dresidualType).Write(tiling.gateType);
    buffers.Tiles((tiling.weightType != kAbsent) + 2 * gated).Rows((tiling.biasType != kAbsent) * (1 + gated));
    buffers.PerRow(2 + kBlockFloats).Floats(2 * kPitchMultiple);
    ChooseTile(tiling, buffers, slices);
    return SetLaunch(context, slices, tiling.twoPass ? tiling.rows * sizeof(float) : 0);
}

}  // namespace backward

class NormDef : public TypedOpDef<NormTypes> {
protected:
    explicit NormDef(const char* name) : TypedOpDef(name, Combinations()) {}

    void DeclareShared() {
        Optional("residual", &NormTypes::residual);
        Optional("gate", &NormTypes::x);
        Optional("weight", &NormTypes::weight);
        Optional("bias", &NormTypes::weight);
        Attr("mean").Bool();
        Attr("silu_gate").Bool();
    }
};

struct MindspeedNorm : NormDef {
    explicit MindspeedNorm(const char* name) : NormDef(name) {
        Required("x", &NormTypes::x);
        DeclareShared();
        Attr("epsilon").Float();
        Attr("keep_sum").Bool();
        Attr("round_sum").Bool();
        Result("y", &NormTypes::y);
        Result("rstd", &NormTypes::statistic);
        Result("sum", &NormTypes::sum);
        Implement(forward::InferShape, forward::Tiling);
    }
};

struct MindspeedNormGrad : NormDef {
    explicit MindspeedNormGrad(const char* name) : NormDef(name) {
        Required("dy", &NormTypes::y);
        Required("x", &NormTypes::x);
        Required("rstd", &NormTypes::statistic);
        DeclareShared();
        Optional("dsum", &NormTypes::sum);
        Attr("x_is_normalised").Bool();
        Attr("split_residual").Bool();
        Attr("slices").Int();
        Result("dx", &NormTypes::x);
        Result("dresidual", &NormTypes::residual);
        Result("dgate", &NormTypes::x);
        Result("dweight", &NormTypes::statistic);
        Result("dbias", &NormTypes::statistic);
        Implement(backward::InferShape, backward::Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedNorm);
OP_ADD(MindspeedNormGrad);

}  // namespace mindspeed_ops
