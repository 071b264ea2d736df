// MindspeedCausalConv1dUpdate: definition, shape inference and tiling.
#include "../common/mixed_types.h"
#include "../common/slices.h"
#include "convolution.h"
#include "pool.h"

namespace mindspeed_ops {
namespace {

enum Input : size_t { kX, kState, kWeight, kBias, kStateIndices };
enum Attribute : size_t { kStateLength = kPoolAttributes, kSilu };
enum Output : size_t { kStateOut, kY };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(kStateOut) = *context->GetRequiredInputShape(kState);
    *context->GetOutputShape(kY) = *context->GetRequiredInputShape(kX);
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    // This is enough for the tokens of a speculative step, which then never move within the window.
    constexpr int64_t kMostSpareRows = 8;
    // A step is bound by memory from this width on, and a wider strip only delays its first write.
    constexpr uint32_t kStepChannels = 1024;
    const Platform platform(context);
    const gert::Shape& x = InputShape(context, kX);
    const int64_t rows = x.GetDim(0);
    const int64_t length = x.GetDim(1);
    const int64_t channels = x.GetDim(2);
    const int64_t taps = InputShape(context, kWeight).GetDim(0);
    const int64_t kept = *context->GetAttrs()->GetInt(kStateLength);
    if (rows < 1 || length < 1 || !ConvFits(taps, channels) || kept < std::max<int64_t>(taps - 1, 1) ||
        kept > kMaxConvStateLength) {
        return ge::GRAPH_FAILED;
    }

    ConvUpdateTiling& tiling = *context->GetTilingData<ConvUpdateTiling>();
    tiling = ConvUpdateTiling{};
    tiling.pool = SlotsOf(context, kStateIndices);
    tiling.spareRows = static_cast<uint32_t>(std::min(length, kMostSpareRows));
    ConvTiling& conv = tiling.conv;
    conv.sequences = {rows, rows * length, length, 0};
    conv.channels = channels;
    conv.taps = static_cast<uint32_t>(taps);
    conv.stateLength = static_cast<uint32_t>(kept);
    conv.silu = *context->GetAttrs()->GetBool(kSilu);
    conv.xType = InputType(context, kX);
    conv.weightType = InputType(context, kWeight);
    conv.biasType = InputType(context, kBias);
    conv.initialType = conv.finalType = InputType(context, kState);

    conv.isStep = length == 1 && kept == kStepStateLength && taps <= kept && conv.xType != kFloat32 &&
                  conv.initialType == conv.xType;
    // StateTransposer, the window, the weights and the bias.
    const int64_t resident = (3 * kept + 1) + (kept + tiling.spareRows) + taps + 1;
    conv.tile = conv.isStep ? TileShape{1, kStepChannels, kStepChannels, 2}
                            : BufferPlan(platform).Read(conv.xType).Write(conv.xType).Tiles(1).Rows(resident).Widest();
    // Strips of one width, and for a few rows enough of them to go round the cores.
    const int64_t wanted = std::max(CeilDiv(channels, conv.tile.cols), platform.vectorCores / rows);
    const int64_t cols = CeilDiv(channels, wanted * kConvStripChannels) * kConvStripChannels;
    conv.tile.cols = static_cast<uint32_t>(std::min(cols, channels));
    // A step works on whole repeats.
    conv.tile.pitch = PitchOf(conv.isStep ? CeilDiv(conv.tile.cols, kRepeatFloats) * kRepeatFloats : conv.tile.cols);
    return SetLaunch(context, std::min(rows * CeilDiv(channels, cols), platform.vectorCores));
}

struct MindspeedCausalConv1dUpdate : TypedOpDef<MixedTypes> {
    explicit MindspeedCausalConv1dUpdate(const char* name) : TypedOpDef(name, MixedCombinations()) {
        Required("x", &MixedTypes::x);
        Required("conv_state", &MixedTypes::first);
        Required("weight", &MixedTypes::second);
        Optional("bias", &MixedTypes::second);
        Optional("state_indices", &MixedTypes::index);
        for (const char* attribute : {"slots", "slot_stride", "state_length"}) Attr(attribute).Int();
        Attr("silu").Bool();
        Result("conv_state", &MixedTypes::first);
        Result("y", &MixedTypes::x);
        Implement(InferShape, Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedCausalConv1dUpdate);

}  // namespace mindspeed_ops
