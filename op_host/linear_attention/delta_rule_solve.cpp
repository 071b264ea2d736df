// MindspeedSolveTril: definition, shape inference and tiling.
#include "../../op_kernel/linear_attention/delta_rule/solve_tiling.h"
#include "../common/op_def.h"
#include "../common/sequences.h"

namespace mindspeed_ops {
namespace {

enum Input : size_t { kA, kCuSeqlens };

struct SolveTrilTypes {
    ge::DataType a;
    ge::DataType inverse;
    ge::DataType index;
};

std::vector<SolveTrilTypes> Combinations() {
    const auto floats = {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT};
    std::vector<SolveTrilTypes> all;
    for (ge::DataType a : floats) {
        for (ge::DataType inverse : floats)
            all.insert(all.end(), {{a, inverse, ge::DT_INT32}, {a, inverse, ge::DT_INT64}});
    }
    return all;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    const gert::Shape& a = InputShape(context, kA);
    const SequenceLayout sequences = SequencesOf(context, kCuSeqlens, a.GetDim(0), a.GetDim(1));
    const int64_t heads = a.GetDim(2);
    const int64_t chunk = a.GetDim(3);
    if (chunk > kMaxSolveChunk || heads * chunk > kMaxMatrixCols || !CoversTokens(sequences)) return ge::GRAPH_FAILED;
    *context->GetTilingData<SolveTrilTiling>() = {sequences, heads, static_cast<uint32_t>(chunk),
                                                  InputType(context, kA), OutputType(context, 0)};
    return SetLaunch(context,
                     std::min((sequences.tokens / chunk + sequences.count) * heads, Platform(context).vectorCores));
}

struct MindspeedSolveTril : TypedOpDef<SolveTrilTypes> {
    explicit MindspeedSolveTril(const char* name) : TypedOpDef(name, Combinations()) {
        Required("a", &SolveTrilTypes::a);
        Optional("cu_seqlens", &SolveTrilTypes::index);
        Result("inverse", &SolveTrilTypes::inverse);
        Implement(InferLikeFirstInput, Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedSolveTril);

}  // namespace mindspeed_ops
