// total[col] = the sum of partials[row, col] over the rows, in their order, on the vector cores.
//
// The backward kernels leave one row of a weight's gradient for each slice of the tokens. Adding the rows here, and not
// with atomics, gives the same bits on every run.
#include "column_sum_tiling.h"
#include "vector/broadcast.h"
#include "vector/stream.h"

extern "C" __global__ __aicore__ void mindspeed_column_sum(GM_ADDR partials, GM_ADDR total, GM_ADDR workspace,
                                                           GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ColumnSumTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const TileShape rowShape{1, plan.tile.cols, plan.tile.pitch, plan.tile.depth};
    TileReader partialsIn(pipe, {partials, plan.cols, kFloat32}, plan.tile);
    TileWriter totalOut(pipe, {total, plan.cols, plan.totalType}, rowShape);
    const Floats rows = AllocateTile(pipe, plan.tile);
    const Floats sums = AllocateTile(pipe, rowShape);

    const Range strips = CoreSlice((plan.cols + plan.tile.cols - 1) / plan.tile.cols);
    const Range ownCols{strips.begin * plan.tile.cols, Least<int64_t>(strips.end * plan.tile.cols, plan.cols)};
    for (TileWalk across(rowShape, {0, 1}, ownCols); !across.Done(); across.Advance()) {
        const Tile strip = across.Current();
        const Range cols{strip.col, strip.col + strip.cols};
        partialsIn.Start({0, plan.rows}, cols);
        AscendC::Duplicate(sums, 0.0f, strip.Count());
        for (TileWalk down(plan.tile, {0, plan.rows}, cols); !down.Done(); down.Advance()) {
            partialsIn.Next(rows, down.Current());
            AccumulateRows(sums, rows, down.Current());
        }
        totalOut.Put(sums, strip);
    }
}
