// y = u * g * sigmoid(alpha * g), with g = min(gate, limit) and u = clamp(up, -limit, limit) + up_bias.
//
// gate and up are the halves of each row of gate_up [rows, 2 * cols]. Each vector core takes a slice of the rows.
#include "swiglu.h"

extern "C" __global__ __aicore__ void mindspeed_clipped_swiglu(GM_ADDR gateUp, GM_ADDR y, GM_ADDR workspace,
                                                               GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SwigluTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader gateIn(pipe, HalfOf(gateUp, Half::kGate, plan), plan.tile);
    TileReader upIn(pipe, HalfOf(gateUp, Half::kUp, plan), plan.tile);
    TileWriter yOut(pipe, {y, plan.cols, plan.type}, plan.tile);
    const Floats values = AllocateTile(pipe, plan.tile);
    const Floats other = AllocateTile(pipe, plan.tile);

    const Range rows = CoreSlice(plan.rows), cols{0, plan.cols};
    gateIn.Start(rows, cols);
    upIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current();
        const int32_t count = tile.Count();
        gateIn.Next(values, tile);
        AscendC::Mins(values, values, plan.limit, count);
        TimesSigmoid(values, values, other, count, plan.alpha);
        upIn.Next(other, tile);
        ClampAndShift(other, plan, count);
        AscendC::Mul(values, values, other, count);
        yOut.Put(values, tile);
    }
}
