// For slot j of token t, with r = rows[t, j]:
//
//   dpermuted[r] = probs[t, j] * dy[t],    dprobs[t, j] = dy[t] . permuted[r], or zero if there is no row r
//
// No two slots have one row. Each vector core takes a slice of the slots, a window at a time, and goes through a window
// once for each strip of the columns.
#include "routed_rows.h"

extern "C" __global__ __aicore__ void mindspeed_token_unpermute_grad(GM_ADDR dy, GM_ADDR rows, GM_ADDR probs,
                                                                     GM_ADDR permuted, GM_ADDR dpermuted,
                                                                     GM_ADDR dprobs, GM_ADDR workspace,
                                                                     GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::UnpermuteTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const TileShape rowShape = RowShapeOf(plan), windowShape{1, kRouteWindow, kRouteWindow, 1};
    const int64_t slots = plan.tokens * plan.k;
    RouteWeights weights(pipe, probs, slots, plan.probsType);
    RoutedRows rowsIn(pipe, plan, permuted, plan.dprobsType == kAbsent ? kAbsent : plan.type, rows);
    TileReader dyIn(pipe, {dy, plan.cols, plan.type}, rowShape);
    TileWriter dpermutedOut(pipe, {dpermuted, plan.cols, plan.type}, rowShape);
    TileWriter dprobsOut(pipe, {dprobs, slots, plan.dprobsType}, windowShape);
    const Floats upstream = AllocateTile(pipe, rowShape), row = AllocateTile(pipe, rowShape);
    const Floats scratch = AllocateFloats(pipe, RowDotScratchFloats(rowShape));
    const Floats dots = AllocateFloats(pipe, kRouteWindow), stripDots = AllocateFloats(pipe, kRouteWindow);

    for (TileWalk windows(windowShape, {0, 1}, CoreSlice(slots)); !windows.Done(); windows.Advance()) {
        const Tile held = windows.Current();
        const Range window{held.col, held.col + held.cols};
        AscendC::Duplicate(dots, 0.0f, kRouteWindow);
        AscendC::Duplicate(stripDots, 0.0f, kRouteWindow);
        for (int64_t strip = 0; strip < CountStrips(plan.cols, plan.tile.cols); ++strip) {
            const Range cols = StripAt(strip, plan.cols, plan.tile.cols);
            dyIn.Start({window.begin / plan.k, (window.end + plan.k - 1) / plan.k}, cols);
            rowsIn.Start(window, cols);
            for (int64_t slot = window.begin; slot < window.end; ++slot) {
                if (slot == window.begin || slot % plan.k == 0) dyIn.Next(upstream, RowTile(plan, slot / plan.k, cols));
                const Tile target = RowTile(plan, rowsIn.Next(row), cols);
                if (target.row < 0) continue;
                if (dprobsOut.Present()) RowDots(stripDots[slot - window.begin], row, upstream, scratch, target);
                if (weights.Present())
                    AlongRow<Arithmetic::kMul>(row, upstream, weights.Blocks({slot, slot + 1}, window.end), cols);
                dpermutedOut.Put(weights.Present() ? row : upstream, target);
            }
            AscendC::Add(dots, dots, stripDots, kRouteWindow);
        }
        if (dprobsOut.Present()) dprobsOut.Put(dots, held);
    }
}
