// y = beta * tanh(gate / beta) * sigmoid(gate) * u, with u = up, or linear_beta * tanh(up / linear_beta).
//
// gate and up are the halves of each row of gate_up [rows, 2 * cols]. Each vector core takes a slice of the rows.
#include "../common/vector/activation.h"
#include "../common/vector/soft_cap.h"
#include "../common/vector/stream.h"
#include "situ_tiling.h"

extern "C" __global__ __aicore__ void mindspeed_situ_glu(GM_ADDR gateUp, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SituTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const Matrix halves{gateUp, 2 * plan.cols, plan.type};
    TileReader upIn(pipe, halves.From(0, plan.cols), plan.tile), gateIn(pipe, halves, plan.tile);
    TileWriter yOut(pipe, {y, plan.cols, plan.type}, plan.tile);
    const Floats up = AllocateTile(pipe, plan.tile), gate = AllocateTile(pipe, plan.tile);
    const SoftCap cap(pipe, plan.tile);

    const Range rows = CoreSlice(plan.rows), cols{0, plan.cols};
    upIn.Start(rows, cols);
    gateIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current();
        const int32_t count = tile.Count();
        upIn.Next(up, tile);
        if (plan.linearBeta > 0) cap.Apply(up, plan.linearBeta, count);
        gateIn.Next(gate, tile);
        TimesSigmoid(up, gate, cap.Scratch(), count);
        cap.Apply(gate, plan.beta, count);
        AscendC::Mul(gate, gate, up, count);
        yOut.Put(gate, tile);
    }
}
