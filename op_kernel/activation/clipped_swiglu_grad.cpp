// The gradients of gate and up, laid out as those two are. common/vector/swiglu.h has the maths.
//
// Each vector core takes a slice of the rows.
#include "swiglu.h"

extern "C" __global__ __aicore__ void mindspeed_clipped_swiglu_grad(GM_ADDR gate, GM_ADDR up, GM_ADDR dy, GM_ADDR dgate,
                                                                    GM_ADDR dup, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SwigluTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader gateIn(pipe, GateOf(gate, plan), plan.tile), upIn(pipe, UpOf(gate, up, plan), plan.tile);
    TileReader dyIn(pipe, {dy, plan.cols, plan.type}, plan.tile);
    TileWriter dgateOut(pipe, GateOf(dgate, plan), plan.tile), dupOut(pipe, UpOf(dgate, dup, plan), plan.tile);
    const Floats g = AllocateTile(pipe, plan.tile), t = AllocateTile(pipe, plan.tile);
    const Floats u = AllocateTile(pipe, plan.tile), scratch = AllocateTile(pipe, plan.tile);
    const SwigluGradient gradient(pipe, plan.constants, plan.tile.rows * plan.tile.pitch);

    const Range rows = CoreSlice(plan.rows), cols{0, plan.cols};
    gateIn.Start(rows, cols);
    dyIn.Start(rows, cols);
    upIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current();
        gateIn.Next(g, tile);
        dyIn.Next(t, tile);
        upIn.Next(u, tile);
        gradient.Apply(g, u, t, scratch, tile.Count());
        dupOut.Put(t, tile);
        dgateOut.Put(u, tile);
    }
}
