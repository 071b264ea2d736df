// y = u * g * sigmoid(alpha * g), with g = min(gate, limit) and u = clamp(up, -limit, limit) + up_bias.
//
// gate and up are [rows, cols] each, or else the halves of one tensor's rows. Each vector core takes a slice of the
// rows.
#include "swiglu.h"

extern "C" __global__ __aicore__ void mindspeed_clipped_swiglu(GM_ADDR gate, GM_ADDR up, GM_ADDR y, GM_ADDR workspace,
                                                               GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SwigluTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader gateIn(pipe, GateOf(gate, plan), plan.tile), upIn(pipe, UpOf(gate, up, plan), plan.tile);
    TileWriter yOut(pipe, {y, plan.cols, plan.type}, plan.tile);
    const Floats values = AllocateTile(pipe, plan.tile), other = AllocateTile(pipe, plan.tile);
    const Swiglu swiglu(plan.constants);

    const Range rows = CoreSlice(plan.rows), cols{0, plan.cols};
    gateIn.Start(rows, cols);
    upIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current();
        gateIn.Next(values, tile);
        swiglu.ActivateGate(values, other, tile.Count());
        upIn.Next(other, tile);
        swiglu.TimesUp(values, other, tile.Count());
        yOut.Put(values, tile);
    }
}
