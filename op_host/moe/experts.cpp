// MindspeedExpertProduct and MindspeedExpertReduce: definitions, shape inference and tiling.
#include "../common/id_list.h"
#include "../common/op_def.h"
#include "../common/slices.h"
#include "routes.h"

namespace mindspeed_ops {
namespace {

struct ExpertTypes {
    ge::DataType x;
    ge::DataType route;
    ge::DataType matrix = x;
    ge::DataType id = ge::DT_INT32;
};

// The fewest tiles that cover `rows`, of even height: a short last one would copy below the full rate.
TileShape EvenTiles(const BufferPlan& buffers, int64_t cols, int64_t rows) {
    rows = std::max<int64_t>(rows, 1);
    return buffers.Tallest(cols, CeilDiv(rows, CeilDiv(rows, buffers.Tallest(cols, rows).rows)));
}

namespace product {

enum Input : size_t { kX, kMatrix, kIds, kWeights };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& matrix = *context->GetRequiredInputShape(kMatrix);
    const gert::Shape& ids = *context->GetRequiredInputShape(kIds);
    *context->GetOutputShape(0) = HasInput(context, kWeights)
                                      ? gert::Shape({ids.GetDim(0), matrix.GetDim(1)})
                                      : gert::Shape({ids.GetDim(0), ids.GetDim(1), matrix.GetDim(1)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    // An instruction steps from row to row by at most 255 blocks.
    constexpr int64_t kMaxStrip = 1024;
    const Platform platform(context);
    const gert::Shape& matrix = InputShape(context, kMatrix);
    const gert::Shape& ids = InputShape(context, kIds);
    ExpertProductTiling& tiling = *context->GetTilingData<ExpertProductTiling>();
    tiling.xType = InputType(context, kX);
    tiling.matrixType = InputType(context, kMatrix);
    tiling.routeType = InputType(context, kWeights);
    const bool reduces = tiling.routeType != kAbsent;
    tiling.groups = reduces ? ids.GetDim(0) : ids.GetShapeSize();
    tiling.terms = reduces ? ids.GetDim(1) : 1;
    tiling.sharers = reduces ? 1 : ids.GetDim(1);
    tiling.experts = matrix.GetDim(0);
    tiling.rows = matrix.GetDim(1);
    tiling.cols = matrix.GetDim(2);
    tiling.idBytes = IdBytes(context, kIds);
    if (tiling.cols > kMaxMatrixCols) return ge::GRAPH_FAILED;

    const int64_t results = tiling.groups * tiling.rows;
    const int64_t cores = NormSlices(results, tiling.terms * tiling.cols, platform.vectorCores);
    BufferPlan buffers(platform);
    // x's stream and its floats; y's stream, the dots and the sums.
    buffers.Read(tiling.matrixType).Tiles(1).PerRow(kRepeatFloats).Rows(3).Floats(3 * kExpertBandRows + kRouteFloats);
    const int64_t strip = StripWidth(tiling.cols, kMaxStrip);
    const int64_t band = std::min({CeilDiv(results, cores), tiling.rows, int64_t{kExpertBandRows}});
    tiling.tile = EvenTiles(buffers, strip, band);
    return SetLaunch(context, cores);
}

struct Def : TypedOpDef<ExpertTypes> {
    explicit Def(const char* name) : TypedOpDef(name, Combinations()) {
        Required("x", &ExpertTypes::x);
        Required("matrix", &ExpertTypes::matrix);
        Required("ids", &ExpertTypes::id);
        Optional("weights", &ExpertTypes::route);
        Result("y", &ExpertTypes::x);
        Implement(InferShape, Tiling);
    }

    static std::vector<ExpertTypes> Combinations() {
        std::vector<ExpertTypes> all;
        for (ge::DataType id : {ge::DT_INT32, ge::DT_INT64}) {
            all.push_back({ge::DT_FLOAT, ge::DT_FLOAT, ge::DT_FLOAT, id});
            for (ge::DataType narrow : {ge::DT_BF16, ge::DT_FLOAT16}) {
                all.push_back({ge::DT_FLOAT, ge::DT_FLOAT, narrow, id});
                for (ge::DataType route : {narrow, ge::DT_FLOAT}) {
                    for (ge::DataType matrix : {narrow, ge::DT_FLOAT}) all.push_back({narrow, route, matrix, id});
                }
            }
        }
        return all;
    }
};

}  // namespace product

namespace reduce {

enum Input : size_t { kX, kWeights };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& x = *context->GetRequiredInputShape(kX);
    *context->GetOutputShape(0) = gert::Shape({x.GetDim(0), x.GetDim(2)});
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const Platform platform(context);
    const gert::Shape& x = InputShape(context, kX);
    ExpertReduceTiling& tiling = *context->GetTilingData<ExpertReduceTiling>();
    tiling.tokens = x.GetDim(0);
    tiling.terms = x.GetDim(1);
    tiling.cols = x.GetDim(2);
    tiling.type = InputType(context, kX);
    tiling.routeType = InputType(context, kWeights);
    if (tiling.cols > kMaxMatrixCols) return ge::GRAPH_FAILED;

    const int64_t strip = StripForTokens(platform, tiling.tokens, tiling.cols);
    // y's stream and the sum.
    BufferPlan buffers(platform);
    buffers.Read(tiling.type).Tiles(1).Rows(tiling.type == kFloat32 ? 3 : 2).Floats(kBankSkewFloats + kRouteFloats);
    tiling.tile = EvenTiles(buffers, strip, tiling.terms);
    return SetLaunch(context, std::min(tiling.tokens * CeilDiv(tiling.cols, strip), platform.vectorCores));
}

struct Def : TypedOpDef<ExpertTypes> {
    explicit Def(const char* name) : TypedOpDef(name, Combinations()) {
        Required("x", &ExpertTypes::x);
        Required("weights", &ExpertTypes::route);
        Result("y", &ExpertTypes::x);
        Implement(InferShape, Tiling);
    }

    static std::vector<ExpertTypes> Combinations() {
        std::vector<ExpertTypes> all;
        for (ge::DataType x : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) {
            all.push_back({x, x});
            if (x != ge::DT_FLOAT) all.push_back({x, ge::DT_FLOAT});
        }
        return all;
    }
};

}  // namespace reduce

using MindspeedExpertProduct = product::Def;
using MindspeedExpertReduce = reduce::Def;

}  // namespace

OP_ADD(MindspeedExpertProduct);
OP_ADD(MindspeedExpertReduce);

}  // namespace mindspeed_ops
