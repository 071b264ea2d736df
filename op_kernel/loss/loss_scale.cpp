// y = x * (upstream / divisor), in the type of y. It finishes a gradient that was summed before the loss's own
// gradient was known. Each vector core takes a slice of the tiles.
#include "base.h"

extern "C" __global__ __aicore__ void mindspeed_loss_scale(GM_ADDR x, GM_ADDR upstream, GM_ADDR divisor, GM_ADDR y,
                                                           GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ScaleTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader xIn(pipe, {x, plan.elements, plan.xType}, plan.tile);
    TileWriter yOut(pipe, {y, plan.elements, plan.yType}, plan.tile);
    const Floats values = AllocateTile(pipe, plan.tile);
    const float scale = ReadScalar(upstream) / ReadScalar(divisor);

    const Range tiles = CoreSlice((plan.elements + plan.tile.cols - 1) / plan.tile.cols);
    const Range own = Range{tiles.begin * plan.tile.cols, tiles.end * plan.tile.cols}.Within({0, plan.elements});
    xIn.Start({0, 1}, own);
    for (TileWalk walk(plan.tile, {0, 1}, own); !walk.Done(); walk.Advance()) {
        xIn.Next(values, walk.Current());
        AscendC::Muls(values, values, scale, walk.Current().Count());
        yOut.Put(values, walk.Current());
    }
}
