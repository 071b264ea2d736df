#include "qk_map.h"

extern "C" __global__ __aicore__ void mindspeed_gdn_qk_map(GM_ADDR q, GM_ADDR k, GM_ADDR qMapped, GM_ADDR kMapped,
                                                           GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::QkMapTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const Range rows = CoreSlice(plan.rows);
    const Range cols{0, plan.tile.cols};
    TileReader qIn(pipe, {q, cols.end, plan.type}, plan.tile);
    TileReader kIn(pipe, {k, cols.end, plan.type}, plan.tile);
    const Matrix qOut{qMapped, plan.group * cols.end, plan.type};
    const Matrix kOut{kMapped, plan.group * cols.end, plan.type};
    QkMap kernel(pipe, plan, qOut.ElementBytes());

    qIn.Start(rows, cols);
    kIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        kernel.Map(qIn, qOut, walk.Current());
        kernel.Map(kIn, kOut, walk.Current());
    }
}
