// MindspeedAttnRes and its gradient: definitions, shape inference and tiling.
#include "../../op_kernel/mhc/attn_res_tiling.h"
#include "../common/op_def.h"
#include "../common/row_tiles.h"

namespace mindspeed_ops {
namespace {

struct AttnResTypes {
    ge::DataType x;
    ge::DataType weight;
    ge::DataType partial = ge::DT_FLOAT;
};

enum Input : size_t { kPrefixSum, kBlocks, kProjWeight };
enum Attribute : size_t { kEps, kSlices };

ge::graphStatus InferGradients(gert::InferShapeContext* context) {
    for (const size_t input : {kPrefixSum, kBlocks})
        *context->GetOutputShape(input) = *context->GetRequiredInputShape(input);
    const int64_t cols = context->GetRequiredInputShape(kPrefixSum)->GetDim(1);
    *context->GetOutputShape(2) = gert::Shape({*context->GetAttrs()->GetInt(kSlices), cols});
    *context->GetOutputShape(3) = *context->GetOutputShape(2);
    return ge::GRAPH_SUCCESS;
}

template <bool backward>
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const gert::Shape& shape = InputShape(context, kBlocks);
    const int64_t tokens = shape.GetDim(0), sources = shape.GetDim(1) + 1, cols = shape.GetDim(2);
    if (sources > kMaxResidualBlocks + 1 || cols > kMaxAttnResCols) return ge::GRAPH_FAILED;
    const int64_t cores =
        backward ? *context->GetAttrs()->GetInt(kSlices) : CoresForRows(platform, tokens, sources * cols);

    // Beside the tiles lie TileIo's four buffers, six tables, the dots' scratch, and the weight with its gradient.
    // Those two are as large as a tile, or else as a row rounded up to whole strips.
    constexpr int64_t kStep = 256, tiles = backward ? 3 : 2, weights = backward ? 2 : 1;
    const int64_t spare = platform.bufferBytes / 4 - 4 * kSourceTileElements - 6 * sources * kBandTokens - kFoldFloats -
                          8 * kBankSkewFloats;
    const auto weightFloats = [cols](int64_t strip, int64_t rows) {
        return CeilDiv(cols, strip) * PitchOf(strip) * rows;
    };
    int64_t strip = 0, rows = 0;
    for (int64_t most = kSourceTileElements; most >= kStep; most -= kStep) {
        strip = StripWidth(cols, most);
        rows = strip < cols ? 1
                            : std::clamp<int64_t>(CeilDiv(tokens, cores), 1,
                                                  std::min<int64_t>(most / PitchOf(strip), kBandTokens));
        if (tiles * rows * PitchOf(strip) + weights * weightFloats(strip, rows) <= spare) break;
    }

    AttnResTiling& tiling = *context->GetTilingData<AttnResTiling>();
    tiling.tokens = tokens;
    tiling.cols = cols;
    tiling.blocks = static_cast<uint32_t>(sources - 1);
    tiling.tile = {static_cast<uint32_t>(rows), static_cast<uint32_t>(strip), PitchOf(strip), 2};
    tiling.weightFloats = static_cast<uint32_t>(weightFloats(strip, rows));
    tiling.type = InputType(context, kPrefixSum);
    tiling.weightType = InputType(context, kProjWeight);
    tiling.eps = *context->GetAttrs()->GetFloat(kEps);
    tiling.inverseCols = 1.0f / static_cast<float>(cols);
    return SetLaunch(context, cores);
}

std::vector<AttnResTypes> Combinations() {
    std::vector<AttnResTypes> all{{ge::DT_FLOAT, ge::DT_FLOAT}};
    for (ge::DataType x : {ge::DT_BF16, ge::DT_FLOAT16}) all.insert(all.end(), {{x, x}, {x, ge::DT_FLOAT}});
    return all;
}

template <bool backward>
struct AttnResDef : TypedOpDef<AttnResTypes> {
    explicit AttnResDef(const char* name) : TypedOpDef(name, Combinations()) {
        for (const char* input : {"prefix_sum", "block_residual"}) Required(input, &AttnResTypes::x);
        for (const char* input : {"proj_weight", "norm_weight"}) Required(input, &AttnResTypes::weight);
        Attr("eps").Float();
        if (backward) {
            Required("dy", &AttnResTypes::x);
            Attr("slices").Int();
            for (const char* output : {"dprefix_sum", "dblock_residual"}) Result(output, &AttnResTypes::x);
            for (const char* output : {"dproj_weight", "dnorm_weight"}) Result(output, &AttnResTypes::partial);
        } else {
            Result("y", &AttnResTypes::x);
        }
        Implement(backward ? InferGradients : InferLikeFirstInput, Tiling<backward>);
    }
};

using MindspeedAttnRes = AttnResDef<false>;
using MindspeedAttnResGrad = AttnResDef<true>;

}  // namespace

OP_ADD(MindspeedAttnRes);
OP_ADD(MindspeedAttnResGrad);

}  // namespace mindspeed_ops
