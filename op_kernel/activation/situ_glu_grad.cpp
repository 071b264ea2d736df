// With g = cap(gate) and u = cap(up) as in the forward, and t = dy * sigmoid(gate):
//
//   dgate = t * u * (g' + g * sigmoid(-gate)),    dup = t * g * u'
//
// Each vector core takes a slice of the rows.
#include "../common/vector/activation.h"
#include "../common/vector/soft_cap.h"
#include "../common/vector/stream.h"
#include "situ_tiling.h"

extern "C" __global__ __aicore__ void mindspeed_situ_glu_grad(GM_ADDR gateUp, GM_ADDR dy, GM_ADDR dgateUp,
                                                              GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SituTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const Matrix halves{gateUp, 2 * plan.cols, plan.type}, gradients{dgateUp, 2 * plan.cols, plan.type};
    TileReader gateIn(pipe, halves, plan.tile), upIn(pipe, halves.From(0, plan.cols), plan.tile);
    TileReader dyIn(pipe, {dy, plan.cols, plan.type}, plan.tile);
    TileWriter dgateOut(pipe, gradients, plan.tile), dupOut(pipe, gradients.From(0, plan.cols), plan.tile);
    const Floats gate = AllocateTile(pipe, plan.tile), dup = AllocateTile(pipe, plan.tile);
    const Floats dgate = AllocateTile(pipe, plan.tile), divisor = AllocateTile(pipe, plan.tile);
    const SoftCap cap(pipe, plan.tile);

    const Range rows = CoreSlice(plan.rows), cols{0, plan.cols};
    gateIn.Start(rows, cols);
    dyIn.Start(rows, cols);
    upIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current();
        const int32_t count = tile.Count();
        gateIn.Next(gate, tile);
        dyIn.Next(dup, tile);
        upIn.Next(dgate, tile);
        TimesSigmoid(dup, gate, divisor, count);
        if (plan.linearBeta > 0) cap.Apply(dgate, plan.linearBeta, count);
        AscendC::Mul(dgate, dgate, dup, count);
        if (plan.linearBeta > 0) AscendC::Mul(dup, dup, cap.Slope(count), count);

        AscendC::Exp(divisor, gate, count);
        AscendC::Adds(divisor, divisor, 1.0f, count);
        cap.Apply(gate, plan.beta, count);
        AscendC::Mul(dup, dup, gate, count);
        dupOut.Put(dup, tile);
        AscendC::Div(gate, gate, divisor, count);
        AscendC::Add(gate, gate, cap.Slope(count), count);
        AscendC::Mul(dgate, dgate, gate, count);
        dgateOut.Put(dgate, tile);
    }
}
