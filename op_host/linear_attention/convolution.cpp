// MindspeedCausalConv1d and MindspeedCausalConv1dGrad: definitions, shape inference and tiling.
#include "convolution.h"

#include "../common/op_def.h"
#include "../common/sequences.h"
#include "../common/slices.h"
#include "../common/tiling.h"

namespace mindspeed_ops {
namespace {

struct ConvTypes {
    ge::DataType x;
    ge::DataType weight;
    ge::DataType index;
    ge::DataType partial = ge::DT_FLOAT;
};

std::vector<ConvTypes> Combinations() {
    std::vector<ConvTypes> all;
    for (ge::DataType index : {ge::DT_INT32, ge::DT_INT64}) {
        for (ge::DataType x : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) {
            all.push_back({x, x, index});
            if (x != ge::DT_FLOAT) all.push_back({x, ge::DT_FLOAT, index});
        }
    }
    return all;
}

// Both operators start with these.
enum SharedInput : size_t { kX, kWeight, kBias, kInitialState, kCuSeqlens, kSeqIdx, kSharedInputs };
enum SharedAttribute : size_t { kSilu, kSharedAttributes };

gert::Shape StateShape(const gert::InferShapeContext* context) {
    const gert::Shape& x = *context->GetRequiredInputShape(kX);
    const gert::Shape* offsets = context->GetOptionalInputShape(kCuSeqlens);
    const int64_t taps = context->GetRequiredInputShape(kWeight)->GetDim(0);
    return gert::Shape({offsets ? offsets->GetShapeSize() - 1 : x.GetDim(0), x.GetDim(2), taps});
}

ConvTiling& ReadCall(gert::TilingContext* context) {
    const gert::Shape& x = InputShape(context, kX);
    ConvTiling& tiling = *context->GetTilingData<ConvTiling>();
    tiling = ConvTiling{};
    tiling.sequences = SequencesOf(context, kCuSeqlens, x.GetDim(0), x.GetDim(1));
    tiling.labelBytes = IdBytes(context, kSeqIdx);
    tiling.channels = x.GetDim(2);
    tiling.taps = static_cast<uint32_t>(std::min<int64_t>(InputShape(context, kWeight).GetDim(0), kMaxTaps + 1));
    tiling.stateLength = tiling.taps;
    tiling.silu = *context->GetAttrs()->GetBool(kSilu);
    tiling.xType = InputType(context, kX);
    tiling.weightType = InputType(context, kWeight);
    tiling.biasType = InputType(context, kBias);
    tiling.initialType = InputType(context, kInitialState);
    return tiling;
}

// The tiles of floats that hold a buffer in and a buffer out.
int64_t StreamTiles(FloatType type) {
    return type == kFloat32 ? 2 : 1;
}

// Adds what ConvBase allocates to `buffers`, and settles the tile and the cores.
ge::graphStatus Finish(gert::TilingContext* context, ConvTiling& tiling, BufferPlan& buffers, int64_t stripChannels) {
    const bool slicesFit = tiling.slices >= 1 && tiling.slices <= std::max<int64_t>(1, tiling.sequences.tokens);
    const bool hasStates = tiling.initialType != kAbsent || tiling.finalType != kAbsent;
    const bool labelsFit = tiling.labelBytes == 0 || (!hasStates && tiling.sequences.offsetBytes == 0);
    if (!ConvFits(tiling.taps, tiling.channels) || !CoversTokens(tiling.sequences) || !slicesFit || !labelsFit) {
        return ge::GRAPH_FAILED;
    }
    // The vector unit is the limit, so each stream has one buffer, and the tile is as tall as can be.
    buffers.Tiles(2 + StreamTiles(tiling.xType)).Rows(2 * tiling.taps + 1).Floats(2 * kBankSkewFloats);
    if (hasStates) buffers.Rows(3 * tiling.taps + 1);
    // At least `taps` rows, since the weights and the states pass through a tile.
    const int64_t rowsRead = CeilDiv(tiling.sequences.tokens, tiling.slices) + 2 * tiling.taps;
    tiling.tile = buffers.Tallest(std::min(tiling.channels, stripChannels), rowsRead);
    tiling.tile.depth = 1;
    if (tiling.tile.rows < tiling.taps) return ge::GRAPH_FAILED;
    const int64_t units = tiling.slices * CeilDiv(tiling.channels, tiling.tile.cols);
    return SetLaunch(context, std::min(units, Platform(context).vectorCores));
}

namespace forward {

enum Input : size_t { kResidual = kSharedInputs };
enum Attribute : size_t { kKeepFinalState = kSharedAttributes };
enum Output : size_t { kY, kFinalState };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& x = *context->GetRequiredInputShape(kX);
    const gert::Shape state = StateShape(context);
    *context->GetOutputShape(kY) = x;
    *context->GetOutputShape(kFinalState) = ShapeIf(*context->GetAttrs()->GetBool(kKeepFinalState), state);
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    ConvTiling& tiling = ReadCall(context);
    tiling.slices = ConvSlices(tiling.sequences.tokens, tiling.channels, platform.vectorCores);
    tiling.residualType = InputType(context, kResidual);
    tiling.finalType = OutputType(context, kFinalState, *context->GetAttrs()->GetBool(kKeepFinalState));
    return Finish(context, tiling, BufferPlan(platform).Tiles(tiling.residualType != kAbsent), kConvStripChannels);
}

}  // namespace forward

namespace backward {

enum Input : size_t { kDy = kSharedInputs, kDfinal };
enum Attribute : size_t { kSlices = kSharedAttributes };
enum Output : size_t { kDx, kDweight, kDbias, kDinitial };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& x = *context->GetRequiredInputShape(kX);
    const gert::Shape state = StateShape(context);
    const int64_t slices = *context->GetAttrs()->GetInt(kSlices);
    *context->GetOutputShape(kDx) = x;
    *context->GetOutputShape(kDweight) = gert::Shape({slices, state.GetDim(2), x.GetDim(2)});
    *context->GetOutputShape(kDbias) = ShapeIf(HasInput(context, kBias), gert::Shape({slices, x.GetDim(2)}));
    *context->GetOutputShape(kDinitial) = ShapeIf(HasInput(context, kInitialState), state);
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    ConvTiling& tiling = ReadCall(context);
    tiling.slices = *context->GetAttrs()->GetInt(kSlices);
    tiling.finalType = InputType(context, kDfinal);
    BufferPlan buffers{Platform(context)};
    // dz's window, the weights again, half a tile of sums for each tap, rounded up, dbias and dinitial.
    buffers.Tiles(1).Rows(2 * tiling.taps).Floats(kBankSkewFloats);
    buffers.Tiles((tiling.taps + 1) / 2).Rows((tiling.taps + 1) / 2);
    buffers.Rows(1 + (tiling.initialType != kAbsent) * tiling.taps);
    // A filter takes an instruction for each 64 channels of each tap, so a narrow strip gives fewer and longer ones.
    return Finish(context, tiling, buffers, kConvStripChannels / 2);
}

}  // namespace backward

class ConvDef : public TypedOpDef<ConvTypes> {
protected:
    explicit ConvDef(const char* name) : TypedOpDef(name, Combinations()) {
        Required("x", &ConvTypes::x);
        Required("weight", &ConvTypes::weight);
        Optional("bias", &ConvTypes::weight);
        Optional("initial_state", &ConvTypes::x);
        Optional("cu_seqlens", &ConvTypes::index);
        Optional("seq_idx", &ConvTypes::index);
        Attr("silu").Bool();
    }
};

struct MindspeedCausalConv1d : ConvDef {
    explicit MindspeedCausalConv1d(const char* name) : ConvDef(name) {
        Optional("residual", &ConvTypes::x);
        Attr("keep_final_state").Bool();
        Result("y", &ConvTypes::x);
        Result("final_state", &ConvTypes::x);
        Implement(forward::InferShape, forward::Tiling);
    }
};

struct MindspeedCausalConv1dGrad : ConvDef {
    explicit MindspeedCausalConv1dGrad(const char* name) : ConvDef(name) {
        Required("dy", &ConvTypes::x);
        Optional("dfinal", &ConvTypes::x);
        Attr("slices").Int();
        Result("dx", &ConvTypes::x);
        Result("dweight", &ConvTypes::partial);
        Result("dbias", &ConvTypes::partial);
        Result("dinitial", &ConvTypes::x);
        Implement(backward::InferShape, backward::Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedCausalConv1d);
OP_ADD(MindspeedCausalConv1dGrad);

}  // namespace mindspeed_ops
