// MindspeedChunkLocalCumsum: definition, shape inference and tiling.
#include "../../op_kernel/linear_attention/cumsum/tiling.h"
#include "../common/op_def.h"
#include "../common/sequences.h"
#include "../common/slices.h"

namespace mindspeed_ops {
namespace {

struct CumsumTypes {
    ge::DataType x;
    ge::DataType y;
    ge::DataType index;
};

std::vector<CumsumTypes> Combinations() {
    std::vector<CumsumTypes> all;
    for (ge::DataType index : {ge::DT_INT32, ge::DT_INT64}) {
        for (ge::DataType x : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) {
            for (ge::DataType y : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) all.push_back({x, y, index});
        }
    }
    return all;
}

enum Input : size_t { kX, kCuSeqlens };
enum Attribute : size_t { kChunkSize, kReverse, kScale };

constexpr int64_t kStripCols = 256;
constexpr int64_t kTransposedStripCols = 32;
constexpr int64_t kTransposedTokens = 128;

// x is [planes, batch, length, cols].
ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const gert::Shape& x = InputShape(context, kX);
    CumsumTiling& tiling = *context->GetTilingData<CumsumTiling>();
    tiling.sequences = SequencesOf(context, kCuSeqlens, x.GetDim(1), x.GetDim(2));
    const int64_t tokens = tiling.sequences.tokens;
    // Planes of one column would fill one lane of each instruction, so they become the columns.
    tiling.transposed = x.GetDim(3) == 1 && tokens <= kMaxMatrixCols;
    tiling.planes = tiling.transposed ? 1 : x.GetDim(0);
    tiling.cols = x.GetDim(tiling.transposed ? 0 : 3);
    tiling.chunkSize = std::min(*context->GetAttrs()->GetInt(kChunkSize), tokens);
    tiling.reverse = *context->GetAttrs()->GetBool(kReverse);
    tiling.scale = *context->GetAttrs()->GetFloat(kScale);
    tiling.inType = InputType(context, kX);
    tiling.outType = OutputType(context, 0);
    if (tiling.chunkSize < 1 || x.GetDim(3) > kMaxMatrixCols || !CoversTokens(tiling.sequences)) {
        return ge::GRAPH_FAILED;
    }

    if (tiling.transposed) {
        // Two tiles, two tables and the streams take at most 128 KiB at this size.
        const auto cols = static_cast<uint32_t>(std::min(tiling.cols, kTransposedStripCols));
        const uint32_t rows = PitchOf(std::min(tokens, kTransposedTokens));
        tiling.tile = {rows, cols, PitchOf(cols), 1};
        tiling.storedTile = {cols, rows, rows, 2};
    } else {
        BufferPlan buffers(platform);
        buffers.Read(tiling.inType).Write(tiling.outType).Tiles(1).Rows(1);
        tiling.tile = tiling.storedTile = buffers.Tallest(std::min(tiling.cols, kStripCols), tokens);
    }
    const int64_t lanes = tiling.planes * CeilDiv(tiling.cols, tiling.tile.cols);
    return SetLaunch(context, NormSlices(lanes * tokens, tiling.tile.pitch, platform.vectorCores));
}

struct MindspeedChunkLocalCumsum : TypedOpDef<CumsumTypes> {
    explicit MindspeedChunkLocalCumsum(const char* name) : TypedOpDef(name, Combinations()) {
        Required("x", &CumsumTypes::x);
        Optional("cu_seqlens", &CumsumTypes::index);
        Attr("chunk_size").Int();
        Attr("reverse").Bool();
        Attr("scale").Float();
        Result("y", &CumsumTypes::y);
        Implement(InferLikeFirstInput, Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedChunkLocalCumsum);

}  // namespace mindspeed_ops
