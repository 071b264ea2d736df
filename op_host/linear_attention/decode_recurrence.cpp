// MindspeedRecurrentGatedDeltaRule, MindspeedRecurrentKda and MindspeedGdnPackedDecode: definitions, shape inference
// and tiling.
#include <cmath>

#include "../common/mixed_types.h"
#include "../common/sequences.h"
#include "channel_gate.h"
#include "pool.h"

namespace mindspeed_ops {
namespace {

struct Heads {
    int64_t key;
    int64_t value;
    int64_t keyDim;
    int64_t valueDim;

    bool Valid() const { return key > 0 && value % key == 0 && keyDim > 0 && keyDim <= kMaxKeyDim; }
};

// Two repeats wide, or one where two would not fit or would leave half of the cores idle.
uint32_t StripCols(const Heads& heads, int64_t sequences, int64_t cores) {
    constexpr int64_t kWide = 2 * kRepeatFloats;
    const bool fits = heads.keyDim * kWide <= kMaxStateStripFloats;
    const bool busy = 2 * sequences * heads.value * CeilDiv(heads.valueDim, kWide) > cores;
    return static_cast<uint32_t>(std::min<int64_t>(heads.valueDim, fits && busy ? kWide : kRepeatFloats));
}

// DeltaState and DeltaTokens allocate this much. Their tiles have three widths, which BufferPlan cannot describe.
int64_t BufferBytes(const RecurrenceTiling& t, int64_t rows, bool perChannel) {
    const auto bytesOf = [](FloatType type) -> int64_t { return type == kFloat32 ? 4 : 2; };
    const int64_t keyPitch = t.keyTile.pitch;
    const int64_t valuePitch = t.valueTile.pitch;
    const int64_t state = (2 * keyPitch + kStateBandRows) * valuePitch + keyPitch * kBlockFloats;
    const int64_t tiles =
        rows * (2 * keyPitch + valuePitch + (1 + kSoftplusScratchTiles) * kPitchMultiple + kRepeatFloats);
    const int64_t perRow = 3 * (1 + kBlockFloats) * PitchOf(rows);
    const int64_t fixed = (5 + kSoftplusScratchTiles) * kBankSkewFloats + kGateParameterRows * kPitchMultiple;
    const int64_t streams =
        2 * (keyPitch + valuePitch) * bytesOf(t.type) + kPitchMultiple * (bytesOf(t.gType) + bytesOf(t.betaType));
    const int64_t channelTiles = 1 + (t.channelGate.form != kNoGate) * kSoftplusScratchTiles;
    const int64_t channels = keyPitch * (rows * (4 * channelTiles + bytesOf(t.gType)) + 4);
    return 4 * (state + tiles + perRow + fixed) + rows * streams + perChannel * channels;
}

ge::graphStatus Finish(gert::TilingContext* context, RecurrenceTiling& tiling, const Heads& heads,
                       bool perChannel = false) {
    const Platform platform(context);
    if (!heads.Valid() || !CoversTokens(tiling.sequences) ||
        std::max({tiling.keyWidth, tiling.valueWidth, perChannel * heads.value * heads.keyDim}) > kMaxMatrixCols) {
        return ge::GRAPH_FAILED;
    }
    tiling.valueHeads = heads.value;
    tiling.group = heads.value / heads.key;
    tiling.valueDim = heads.valueDim;
    const uint32_t strip = StripCols(heads, tiling.sequences.count, platform.vectorCores);
    tiling.keyTile = {0, static_cast<uint32_t>(heads.keyDim), PitchOf(heads.keyDim), 1};
    tiling.valueTile = {0, strip, PitchOf(strip), 1};
    tiling.gateTile = {0, 1, kPitchMultiple, 1};

    const int64_t length = std::max<int64_t>(tiling.sequences.tokens, 1);
    auto rows = static_cast<uint32_t>(std::min<int64_t>(length, kMaxTileRows));
    while (rows > 0 && BufferBytes(tiling, rows, perChannel) > platform.bufferBytes) --rows;
    if (rows == 0) return ge::GRAPH_FAILED;
    tiling.keyTile.rows = tiling.valueTile.rows = tiling.gateTile.rows = rows;
    return SetLaunch(context, std::min(heads.value * CeilDiv(heads.valueDim, strip) * length, platform.vectorCores));
}

namespace recurrent {

// Only KDA has the last two inputs and the last three attributes.
enum Input : size_t { kQ, kK, kV, kG, kBeta, kInitialState, kCuSeqlens, kALog, kDtBias };
enum Attribute : size_t { kScale, kNormalise, kKeepFinalState, kGateForm, kBound, kBetaTop };
enum Output : size_t { kO, kFinalState };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& q = *context->GetRequiredInputShape(kQ);
    const gert::Shape& v = *context->GetRequiredInputShape(kV);
    const gert::Shape* offsets = context->GetOptionalInputShape(kCuSeqlens);
    const gert::Shape state(
        {offsets ? offsets->GetShapeSize() - 1 : q.GetDim(0), v.GetDim(2), q.GetDim(3), v.GetDim(3)});
    *context->GetOutputShape(kO) = v;
    *context->GetOutputShape(kFinalState) = ShapeIf(*context->GetAttrs()->GetBool(kKeepFinalState), state);
    return ge::GRAPH_SUCCESS;
}

template <bool perChannel>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::Shape& q = InputShape(context, kQ);
    const gert::Shape& v = InputShape(context, kV);
    const Heads heads{q.GetDim(2), v.GetDim(2), q.GetDim(3), v.GetDim(3)};
    RecurrenceTiling& tiling = *context->GetTilingData<RecurrenceTiling>();
    tiling = RecurrenceTiling{};
    tiling.sequences = SequencesOf(context, kCuSeqlens, q.GetDim(0), q.GetDim(1));
    tiling.pool = {tiling.sequences.count, heads.value * heads.keyDim * heads.valueDim, 0};
    tiling.keyWidth = heads.key * heads.keyDim;
    tiling.valueWidth = heads.value * heads.valueDim;
    tiling.scale = *context->GetAttrs()->GetFloat(kScale);
    tiling.normalise = *context->GetAttrs()->GetBool(kNormalise);
    tiling.type = InputType(context, kQ);
    tiling.gType = InputType(context, kG);
    tiling.betaType = InputType(context, kBeta);
    tiling.initialType = InputType(context, kInitialState);
    tiling.finalType = OutputType(context, kFinalState, *context->GetAttrs()->GetBool(kKeepFinalState));
    if (perChannel) {
        tiling.channelGate = ChannelGateOf(context, kALog, kGateForm);
        tiling.betaTop = *context->GetAttrs()->GetFloat(kBetaTop);
    }
    return Finish(context, tiling, heads, perChannel);
}

}  // namespace recurrent

namespace packed {

enum Input : size_t { kState, kQkv, kB, kA, kALog, kDtBias, kStateIndices };
enum Attribute : size_t { kKeyDim = kPoolAttributes, kValueDim };
enum Output : size_t { kStateOut, kO };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& b = *context->GetRequiredInputShape(kB);
    *context->GetOutputShape(kStateOut) = *context->GetRequiredInputShape(kState);
    *context->GetOutputShape(kO) = gert::Shape({b.GetDim(0), b.GetDim(1), *context->GetAttrs()->GetInt(kValueDim)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::RuntimeAttrs& attributes = *context->GetAttrs();
    const int64_t rows = InputShape(context, kQkv).GetDim(0);
    const int64_t width = InputShape(context, kQkv).GetDim(1);
    Heads heads{0, InputShape(context, kB).GetDim(1), *attributes.GetInt(kKeyDim), *attributes.GetInt(kValueDim)};
    const int64_t keyCols = width - heads.value * heads.valueDim;
    if (heads.keyDim < 1 || keyCols % (2 * heads.keyDim) != 0) return ge::GRAPH_FAILED;
    heads.key = keyCols / (2 * heads.keyDim);

    RecurrenceTiling& tiling = *context->GetTilingData<RecurrenceTiling>();
    tiling = RecurrenceTiling{};
    tiling.sequences = {rows, rows, 1, 0};
    tiling.pool = SlotsOf(context, kStateIndices);
    tiling.keyWidth = tiling.valueWidth = width;
    tiling.keyStart = keyCols / 2;
    tiling.valueStart = keyCols;
    tiling.scale = static_cast<float>(1 / std::sqrt(heads.keyDim));
    tiling.normalise = 1;
    tiling.type = tiling.gType = tiling.betaType = InputType(context, kQkv);
    tiling.aLogType = InputType(context, kALog);
    tiling.dtBiasType = InputType(context, kDtBias);
    tiling.initialType = tiling.finalType = kFloat32;
    return Finish(context, tiling, heads);
}

}  // namespace packed

template <bool perChannel>
struct RecurrentDef : TypedOpDef<MixedTypes> {
    explicit RecurrentDef(const char* name) : TypedOpDef(name, MixedCombinations()) {
        for (const char* tensor : {"q", "k", "v"}) Required(tensor, &MixedTypes::x);
        Required("g", &MixedTypes::first);
        Required("beta", &MixedTypes::second);
        Optional("initial_state", &MixedTypes::wide);
        Optional("cu_seqlens", &MixedTypes::index);
        Attr("scale").Float();
        Attr("normalise").Bool();
        Attr("keep_final_state").Bool();
        if (perChannel) {
            for (const char* parameter : {"a_log", "dt_bias"}) Optional(parameter, &MixedTypes::wide);
            Attr("gate_form").Int();
            for (const char* attribute : {"bound", "beta_top"}) Attr(attribute).Float();
        }
        Result("o", &MixedTypes::x);
        Result("final_state", &MixedTypes::wide);
        Implement(recurrent::InferShape, recurrent::Tiling<perChannel>);
    }
};

using MindspeedRecurrentGatedDeltaRule = RecurrentDef<false>;
using MindspeedRecurrentKda = RecurrentDef<true>;

struct MindspeedGdnPackedDecode : TypedOpDef<MixedTypes> {
    explicit MindspeedGdnPackedDecode(const char* name) : TypedOpDef(name, MixedCombinations()) {
        Required("state", &MixedTypes::wide);
        for (const char* tensor : {"packed_qkv", "b", "a"}) Required(tensor, &MixedTypes::x);
        Required("a_log", &MixedTypes::first);
        Required("dt_bias", &MixedTypes::second);
        Optional("state_indices", &MixedTypes::index);
        for (const char* attribute : {"slots", "slot_stride", "key_dim", "value_dim"}) Attr(attribute).Int();
        Result("state", &MixedTypes::wide);
        Result("o", &MixedTypes::x);
        Implement(packed::InferShape, packed::Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedRecurrentGatedDeltaRule);
OP_ADD(MindspeedRecurrentKda);
OP_ADD(MindspeedGdnPackedDecode);

}  // namespace mindspeed_ops
