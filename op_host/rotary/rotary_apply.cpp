// MindspeedRotary and MindspeedRotaryTableGrad: definitions, shape inference and tiling.
//
// A strided input comes as the run of elements from its first to its last, and attributes give its sizes and strides.
#include "../../op_kernel/rotary/rotary_tiling.h"
#include "../common/op_def.h"
#include "../common/slices.h"
#include "../common/tiling.h"

namespace mindspeed_ops {
namespace {

struct RotaryTypes {
    ge::DataType x;
    ge::DataType table;
};

// Both operators start with these. The strides take three attributes.
enum SharedAttribute : size_t { kBatches, kLength, kHeads, kChannels, kXStrides, kInterleaved = kXStrides + 3, kOwn };

HeadStrides StridesAt(const gert::RuntimeAttrs& attributes, size_t first) {
    return {*attributes.GetInt(first), *attributes.GetInt(first + 1), *attributes.GetInt(first + 2)};
}

RotaryTiling& ReadCall(gert::TilingContext* context, int64_t rotary, FloatType tableType) {
    const gert::RuntimeAttrs& attributes = *context->GetAttrs();
    RotaryTiling& tiling = *context->GetTilingData<RotaryTiling>();
    tiling = RotaryTiling{};
    tiling.batches = *attributes.GetInt(kBatches);
    tiling.tableLength = tiling.length = *attributes.GetInt(kLength);
    tiling.heads = *attributes.GetInt(kHeads);
    tiling.channels = static_cast<uint32_t>(std::clamp<int64_t>(*attributes.GetInt(kChannels), 0, UINT32_MAX));
    tiling.rotary = static_cast<uint32_t>(rotary);
    tiling.pitch = PitchOf(tiling.channels);
    tiling.x = StridesAt(attributes, kXStrides);
    tiling.xType = InputType(context, 0);
    tiling.tableType = tableType;
    tiling.interleaved = *attributes.GetBool(kInterleaved);
    tiling.alignedHalves = !tiling.interleaved && rotary % (2 * kBlockFloats) == 0;
    return tiling;
}

bool Spans(const gert::Shape& elements, const HeadStrides& strides, const RotaryTiling& tiling) {
    const int64_t last =
        (tiling.batches - 1) * strides.batch + (tiling.length - 1) * strides.token + (tiling.heads - 1) * strides.head;
    return tiling.heads == 0 || last + tiling.channels == elements.GetShapeSize();
}

// Both kernels double-buffer two tiles and two tables, and hold two tables of floats. `ownTiles` are of floats too.
ge::graphStatus Finish(gert::TilingContext* context, RotaryTiling& tiling, int64_t ownTiles) {
    if (tiling.rotary == 0 || tiling.rotary % 2 != 0 || tiling.rotary > tiling.channels ||
        tiling.channels > kMaxRotaryChannels || !Spans(InputShape(context, 0), tiling.x, tiling)) {
        return ge::GRAPH_FAILED;
    }
    const Platform platform(context);
    const int64_t tokens = tiling.batches * tiling.length, heads = std::max<int64_t>(tiling.heads, 1);
    const int64_t cores = NormSlices(tokens, heads * tiling.channels, platform.vectorCores);
    // Both count floats for each element. A tile in 16 bits takes as much with its copy in floats as one that came as
    // floats.
    const int64_t tiles = 4 + ownTiles + (tiling.alignedHalves ? 0 : 2), tables = tiling.tableType == kFloat32 ? 6 : 4;
    const int64_t capacity = (platform.bufferBytes / 4 - (tiles + tables) * kBankSkewFloats) / tiling.pitch - 1;
    const int64_t mostHeads = std::min<int64_t>((capacity - tables) / tiles, kMaxTileRows);
    tiling.tileHeads = static_cast<uint32_t>(CeilDiv(heads, CeilDiv(heads, mostHeads)));
    const int64_t fit = std::min({capacity / (tiles * heads + tables), kMaxTileRows / heads, CeilDiv(tokens, cores)});
    tiling.tileTokens = static_cast<uint32_t>(std::max<int64_t>(fit, 1));
    return SetLaunch(context, cores);
}

namespace rotation {

// cos and sin are [B or 1, S, R].
enum Input : size_t { kX, kCos };
enum Attribute : size_t { kTransposed = kOwn };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const auto size = [context](size_t index) { return *context->GetAttrs()->GetInt(index); };
    *context->GetOutputShape(0) = gert::Shape({size(kBatches), size(kLength), size(kHeads), size(kChannels)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::Shape& cos = InputShape(context, kCos);
    RotaryTiling& tiling = ReadCall(context, cos.GetDim(2), InputType(context, kCos));
    tiling.transposed = *context->GetAttrs()->GetBool(kTransposed);
    if (cos.GetDim(0) != tiling.batches) {
        tiling.tableLength = 0;
    } else if (tiling.x.batch == tiling.length * tiling.x.token) {
        // A tile may then cross from one batch to the next, which matters when each has few tokens.
        tiling.length *= tiling.batches;
        tiling.batches = 1;
    }
    return Finish(context, tiling, 0);
}

}  // namespace rotation

namespace tables {

enum Input : size_t { kX, kDy };
enum Attribute : size_t { kDyStrides = kOwn, kRotary = kDyStrides + 3 };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const auto size = [context](size_t index) { return *context->GetAttrs()->GetInt(index); };
    *context->GetOutputShape(0) = *context->GetOutputShape(1) =
        gert::Shape({size(kBatches), size(kLength), size(kRotary)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    RotaryTiling& tiling = ReadCall(context, *context->GetAttrs()->GetInt(kRotary), OutputType(context, 0));
    tiling.dy = StridesAt(*context->GetAttrs(), kDyStrides);
    return Spans(InputShape(context, kDy), tiling.dy, tiling) ? Finish(context, tiling, 1) : ge::GRAPH_FAILED;
}

}  // namespace tables

class RotaryDef : public TypedOpDef<RotaryTypes> {
protected:
    explicit RotaryDef(const char* name)
        : TypedOpDef(name, {{ge::DT_BF16, ge::DT_BF16},
                            {ge::DT_BF16, ge::DT_FLOAT},
                            {ge::DT_FLOAT16, ge::DT_FLOAT16},
                            {ge::DT_FLOAT16, ge::DT_FLOAT},
                            {ge::DT_FLOAT, ge::DT_FLOAT}}) {
        Required("x", &RotaryTypes::x);
        for (const char* size : {"batches", "length", "heads", "channels"}) Attr(size).Int();
        for (const char* stride : {"x_batch_stride", "x_token_stride", "x_head_stride"}) Attr(stride).Int();
        Attr("interleaved").Bool();
    }
};

struct MindspeedRotary : RotaryDef {
    explicit MindspeedRotary(const char* name) : RotaryDef(name) {
        Required("cos", &RotaryTypes::table);
        Required("sin", &RotaryTypes::table);
        Attr("transposed").Bool();
        Result("y", &RotaryTypes::x);
        Implement(rotation::InferShape, rotation::Tiling);
    }
};

struct MindspeedRotaryTableGrad : RotaryDef {
    explicit MindspeedRotaryTableGrad(const char* name) : RotaryDef(name) {
        Required("dy", &RotaryTypes::x);
        for (const char* stride : {"dy_batch_stride", "dy_token_stride", "dy_head_stride"}) Attr(stride).Int();
        Attr("rotary").Int();
        Result("dcos", &RotaryTypes::table);
        Result("dsin", &RotaryTypes::table);
        Implement(tables::InferShape, tables::Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedRotary);
OP_ADD(MindspeedRotaryTableGrad);

}  // namespace mindspeed_ops
