// With s = sigmoid(z): dup = dy * s * g, and dgate = up * (dy * s + dup * (1 - s) * dz/dg).
//
// Each vector core takes a slice of the rows.
#include "geglu.h"

extern "C" __global__ __aicore__ void mindspeed_geglu_grad(GM_ADDR gate, GM_ADDR up, GM_ADDR dy, GM_ADDR dgate,
                                                           GM_ADDR dup, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::GegluTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader gateIn(pipe, {gate, plan.cols, plan.type}, plan.tile), upIn(pipe, {up, plan.cols, plan.type}, plan.tile);
    TileReader dyIn(pipe, {dy, plan.cols, plan.type}, plan.tile);
    TileWriter dgateOut(pipe, {dgate, plan.cols, plan.type}, plan.tile);
    TileWriter dupOut(pipe, {dup, plan.cols, plan.type}, plan.tile);
    const Floats g = AllocateTile(pipe, plan.tile), denominator = AllocateTile(pipe, plan.tile);
    const Floats gated = AllocateTile(pipe, plan.tile), result = AllocateTile(pipe, plan.tile);

    const Range rows = CoreSlice(plan.rows), cols{0, plan.cols};
    gateIn.Start(rows, cols);
    dyIn.Start(rows, cols);
    upIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current();
        const int32_t count = tile.Count();
        gateIn.Next(g, tile);
        GeluDenominator(denominator, g, count);
        dyIn.Next(gated, tile);
        AscendC::Div(gated, gated, denominator, count);
        AscendC::Mul(result, gated, g, count);
        dupOut.Put(result, tile);
        // dup * (1 - s) is zero where the sigmoid saturates, so it comes first and g^2 never overflows.
        AscendC::Div(denominator, result, denominator, count);
        AscendC::Sub(result, result, denominator, count);
        AscendC::Axpy(gated, result, kGeluLinear, count);
        AscendC::Mul(result, result, g, count);
        AscendC::Mul(result, result, g, count);
        AscendC::Axpy(gated, result, 3 * kGeluCubic, count);
        upIn.Next(g, tile);
        AscendC::Mul(result, gated, g, count);
        dgateOut.Put(result, tile);
    }
}
