// KDA's gate, on the vector cores. For g of [tokens, heads, K], with x = g + dt_bias:
//
//   y = -exp(A_log) * softplus(x)        or, with a bound,        y = bound * sigmoid(exp(A_log) * x)
#include "../../common/vector/stream.h"
#include "channels.h"

extern "C" __global__ __aicore__ void mindspeed_kda_gate(GM_ADDR g, GM_ADDR aLog, GM_ADDR dtBias, GM_ADDR y,
                                                         GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::KdaGateTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const int64_t width = plan.heads * plan.keyDim;
    TileReader gIn(pipe, {g, width, plan.type}, plan.tile);
    TileWriter yOut(pipe, {y, width, plan.yType}, plan.tile);
    const Floats values = AllocateTile(pipe, plan.tile);
    ChannelGate gate(pipe, plan.tile, plan.gate, aLog, dtBias, plan.keyDim);

    for (Range tasks = GateTask::OfThisCore(plan); !tasks.Empty(); ++tasks.begin) {
        const GateTask task(plan, tasks.begin);
        gate.LoadHead(task.head, task.channels);
        gIn.Start(task.tokens, task.cols);
        for (TileWalk walk(plan.tile, task.tokens, task.cols); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            gIn.Next(values, tile);
            gate.Apply(values, tile);
            yOut.Put(values, tile);
        }
    }
}
