// y[t] = the sum over k of weights[t, k] * x[t, k], on the vector cores.
//
// Each product is rounded to float, and the products are added in the order of k, with no fused multiply-add. So the
// result has the bits of the same loop in PyTorch. A unit of work is one token in a strip of the columns.
#include "routes.h"

extern "C" __global__ __aicore__ void mindspeed_expert_reduce(GM_ADDR x, GM_ADDR weights, GM_ADDR y, GM_ADDR workspace,
                                                              GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ExpertReduceTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const TileShape rowShape{1, plan.tile.cols, plan.tile.pitch, plan.tile.depth};
    RouteWeights routes(pipe, weights, plan.tokens * plan.terms, plan.routeType);
    TileReader xIn(pipe, {x, plan.cols, plan.type}, plan.tile);
    TileWriter yOut(pipe, {y, plan.cols, plan.type}, rowShape);
    const Floats products = AllocateTile(pipe, plan.tile);
    const Floats sum = AllocateTile(pipe, rowShape);

    const int64_t strips = (plan.cols + plan.tile.cols - 1) / plan.tile.cols;
    const Range units = CoreSlice(plan.tokens * strips);
    const int64_t lastRow = CeilDiv(units.end, strips) * plan.terms;
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
        const int64_t token = unit / strips;
        const int64_t col = unit % strips * plan.tile.cols;
        const Range rows{token * plan.terms, (token + 1) * plan.terms};
        const Range cols{col, Least<int64_t>(col + plan.tile.cols, plan.cols)};
        const Tile result = TileWalk(rowShape, {token, token + 1}, cols).Current();
        xIn.Start(rows, cols);
        AscendC::Duplicate(sum, 0.0f, result.Count());
        for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            const Floats factors = routes.Blocks(tile.Rows(), lastRow);
            xIn.Next(products, tile);
            Scale(products, PerRow(factors), tile);
            AccumulateRows(sum, products, tile);
        }
        yOut.Put(sum, result);
    }
}
