// MindspeedCausalConv1dUpdate: definition, shape inference and tiling.
#include "../op_kernel/decode/tiling.h"
#include "common/id_list.h"
#include "common/mixed_types.h"
#include "common/slices.h"

namespace mindspeed_ops {
namespace {

enum Input : size_t { kX, kState, kWeight, kBias, kStateIndices };
enum Output : size_t { kStateOut, kY };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& x = *context->GetRequiredInputShape(kX);
    const gert::Shape& state = *context->GetRequiredInputShape(kState);
    if (x.GetDimNum() != 2 || state.GetDimNum() != 3 || state.GetDim(1) != x.GetDim(1)) return ge::GRAPH_FAILED;
    *context->GetOutputShape(kStateOut) = state;
    *context->GetOutputShape(kY) = x;
    const bool fits = AbsentOr(context, kWeight, gert::Shape({state.GetDim(2), x.GetDim(1)})) &&
                      AbsentOr(context, kBias, gert::Shape({x.GetDim(1)})) &&
                      AbsentOr(context, kStateIndices, gert::Shape({x.GetDim(0)}));
    return fits ? ge::GRAPH_SUCCESS : ge::GRAPH_FAILED;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const gert::Shape& state = InputShape(context, kState);
    const int64_t rows = InputShape(context, kX).GetDim(0);
    const int64_t channels = state.GetDim(1);
    const int64_t taps = state.GetDim(2);
    if (rows < 1 || taps < kMinTaps || taps > kMaxTaps || channels > kMaxMatrixCols) return ge::GRAPH_FAILED;

    ConvUpdateTiling& tiling = *context->GetTilingData<ConvUpdateTiling>();
    tiling = ConvUpdateTiling{};
    tiling.pool = {state.GetDim(0), IdBytes(context, kStateIndices)};
    ConvTiling& conv = tiling.conv;
    conv.sequences = {rows, rows, 1, 0};
    conv.channels = channels;
    conv.taps = static_cast<uint32_t>(taps);
    conv.silu = *context->GetAttrs()->GetBool(0);
    conv.xType = InputType(context, kX);
    conv.weightType = InputType(context, kWeight);
    conv.biasType = InputType(context, kBias);
    conv.initialType = conv.finalType = InputType(context, kState);

    // StateTransposer, the window, the weights and the bias.
    const int64_t resident = (3 * taps + 1) + (taps + 1) + taps + 1;
    conv.tile = BufferPlan(platform).Read(conv.xType).Write(conv.xType).Tiles(1).Rows(resident).Widest();
    // Strips of one width, and for a few rows enough of them to go round the cores.
    const int64_t wanted = std::max(CeilDiv(channels, conv.tile.cols), platform.vectorCores / rows);
    const int64_t cols = CeilDiv(channels, wanted * kConvStripChannels) * kConvStripChannels;
    conv.tile.cols = static_cast<uint32_t>(std::min(cols, channels));
    conv.tile.pitch = PitchOf(conv.tile.cols);
    return SetLaunch(context, std::min(rows * CeilDiv(channels, cols), platform.vectorCores));
}

struct MindspeedCausalConv1dUpdate : TypedOpDef<MixedTypes> {
    explicit MindspeedCausalConv1dUpdate(const char* name) : TypedOpDef(name, MixedCombinations()) {
        Required("x", &MixedTypes::x);
        Required("conv_state", &MixedTypes::first);
        Required("weight", &MixedTypes::second);
        Optional("bias", &MixedTypes::second);
        Optional("state_indices", &MixedTypes::index);
        Attr("silu").Bool();
        Result("conv_state", &MixedTypes::first);
        Result("y", &MixedTypes::x);
        Implement(InferShape, Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedCausalConv1dUpdate);

}  // namespace mindspeed_ops
