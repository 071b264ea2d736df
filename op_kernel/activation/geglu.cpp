// y = gelu(gate) * up, all [rows, cols]. Each vector core takes a slice of the rows.
#include "geglu.h"

extern "C" __global__ __aicore__ void mindspeed_geglu(GM_ADDR gate, GM_ADDR up, GM_ADDR y, GM_ADDR workspace,
                                                      GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::GegluTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader gateIn(pipe, {gate, plan.cols, plan.type}, plan.tile), upIn(pipe, {up, plan.cols, plan.type}, plan.tile);
    TileWriter yOut(pipe, {y, plan.cols, plan.type}, plan.tile);
    const Floats values = AllocateTile(pipe, plan.tile), other = AllocateTile(pipe, plan.tile);

    const Range rows = CoreSlice(plan.rows), cols{0, plan.cols};
    gateIn.Start(rows, cols);
    upIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current();
        gateIn.Next(values, tile);
        GeluDenominator(other, values, tile.Count());
        AscendC::Div(values, values, other, tile.Count());
        upIn.Next(other, tile);
        AscendC::Mul(values, values, other, tile.Count());
        yOut.Put(values, tile);
    }
}
