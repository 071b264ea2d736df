// y[t] = the sum over j of probs[t, j] * permuted[rows[t, j]], added in the order of j, for probs [tokens, k] and y
// [tokens, cols].
//
// Absent probs are ones, which makes this the permute's gradient too. A slot whose row is outside the matrix adds
// nothing. A lane is a strip of the columns, and each vector core takes a slice of the lanes' tokens.
#include "routed_rows.h"

extern "C" __global__ __aicore__ void mindspeed_token_unpermute(GM_ADDR permuted, GM_ADDR rows, GM_ADDR probs,
                                                                GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::UnpermuteTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    RouteWeights weights(pipe, probs, plan.tokens * plan.k, plan.probsType);
    RoutedRows rowsIn(pipe, plan, permuted, plan.type, rows);
    TileWriter yOut(pipe, {y, plan.cols, plan.type}, RowShapeOf(plan));
    const Floats row = AllocateTile(pipe, RowShapeOf(plan)), sum = AllocateTile(pipe, RowShapeOf(plan));

    for (LaneWalk lane(CountStrips(plan.cols, plan.tile.cols), plan.tokens); !lane.Done(); lane.Advance()) {
        const Range tokens = lane.Slice(), cols = StripAt(lane.Lane(), plan.cols, plan.tile.cols);
        rowsIn.Start({tokens.begin * plan.k, tokens.end * plan.k}, cols);
        for (int64_t token = tokens.begin; token < tokens.end; ++token) {
            const Tile result = RowTile(plan, token, cols);
            AscendC::Duplicate(sum, 0.0f, result.Count());
            for (int64_t slot = token * plan.k; slot < (token + 1) * plan.k; ++slot) {
                if (rowsIn.Next(row) < 0) continue;
                if (weights.Present()) {
                    const Floats weight = weights.Blocks({slot, slot + 1}, tokens.end * plan.k);
                    AlongRow<Arithmetic::kMulAdd>(sum, row, weight, cols);
                } else {
                    AscendC::Add(sum, sum, row, result.Count());
                }
            }
            yOut.Put(sum, result);
        }
    }
}
