// With g and u as in the forward, s = sigmoid(alpha * g) and t = dy * s:
//
//   dgate = t * u * (1 + alpha * (g - g * s))    where gate <= limit
//   dup   = t * g                                where |up| <= limit
//
// and zero elsewhere. Each vector core takes a slice of the rows.
#include "../common/vector/select.h"
#include "swiglu.h"

extern "C" __global__ __aicore__ void mindspeed_clipped_swiglu_grad(GM_ADDR gateUp, GM_ADDR dy, GM_ADDR dgateUp,
                                                                    GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SwigluTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader gateIn(pipe, HalfOf(gateUp, Half::kGate, plan), plan.tile);
    TileReader upIn(pipe, HalfOf(gateUp, Half::kUp, plan), plan.tile);
    TileReader dyIn(pipe, {dy, plan.cols, plan.type}, plan.tile);
    TileWriter dgateOut(pipe, HalfOf(dgateUp, Half::kGate, plan), plan.tile);
    TileWriter dupOut(pipe, HalfOf(dgateUp, Half::kUp, plan), plan.tile);
    const Floats g = AllocateTile(pipe, plan.tile);
    const Floats t = AllocateTile(pipe, plan.tile);
    const Floats u = AllocateTile(pipe, plan.tile);
    const Floats dgate = AllocateTile(pipe, plan.tile);
    const Bits gateInside = AllocateBits(pipe, plan.tile.rows * plan.tile.pitch);
    const Bits upInside = AllocateBits(pipe, plan.tile.rows * plan.tile.pitch);

    const Range rows = CoreSlice(plan.rows), cols{0, plan.cols};
    gateIn.Start(rows, cols);
    dyIn.Start(rows, cols);
    upIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current();
        const int32_t count = tile.Count();
        gateIn.Next(g, tile);
        dyIn.Next(t, tile);
        upIn.Next(u, tile);
        Where(gateInside, g, AscendC::CMPMODE::LE, plan.limit, count);
        AscendC::Mins(g, g, plan.limit, count);
        AscendC::Abs(dgate, u, count);
        Where(upInside, dgate, AscendC::CMPMODE::LE, plan.limit, count);
        ClampAndShift(u, plan, count);

        TimesSigmoid(t, g, dgate, count, plan.alpha);
        ToSiluExcess(dgate, g, count);
        AscendC::Mul(g, g, t, count);
        KeepOr(g, upInside, 0.0f, count);
        dupOut.Put(g, tile);

        AscendC::Mul(u, u, t, count);
        AscendC::Mul(dgate, dgate, u, count);
        AscendC::Axpy(u, dgate, plan.alpha, count);
        KeepOr(u, gateInside, 0.0f, count);
        dgateOut.Put(u, tile);
    }
}
