// The gradients of KDA's gate, on the vector cores. With x = g + dt_bias and rate = exp(A_log):
//
//   dg = dy * -rate * sigmoid(x)                      dA_log = the sum of dy * y
//   dg = dy * bound * rate * sigmoid'(rate * x)       dA_log = the sum of dg * x         with a bound
//
// ddt_bias is the sum of dg over the tokens. Each task writes its own part of both sums.
#include "../../common/vector/reduce.h"
#include "../../common/vector/stream.h"
#include "channels.h"

extern "C" __global__ __aicore__ void mindspeed_kda_gate_grad(GM_ADDR g, GM_ADDR aLog, GM_ADDR dtBias, GM_ADDR dy,
                                                              GM_ADDR dg, GM_ADDR daLog, GM_ADDR ddtBias,
                                                              GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::KdaGateTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const int64_t width = plan.heads * plan.keyDim;
    TileReader gIn(pipe, {g, width, plan.type}, plan.tile);
    TileReader dyIn(pipe, {dy, width, plan.yType}, plan.tile);
    TileWriter dgOut(pipe, {dg, width, plan.type}, plan.tile);
    const Floats values = AllocateTile(pipe, plan.tile);
    const Floats gradient = AllocateTile(pipe, plan.tile);
    // A whole tile of each, since shorter sums round less.
    const Floats aLogSums = AllocateTile(pipe, plan.tile);
    const Floats dtBiasSums = AllocateTile(pipe, plan.tile);
    const Floats scratch = AllocateFloats(pipe, Greatest(plan.tile.rows * plan.tile.pitch, kRepeatFloats));
    ChannelGate gate(pipe, plan.tile, plan.gate, aLog, dtBias, plan.keyDim);

    for (Range tasks = GateTask::OfThisCore(plan); !tasks.Empty(); ++tasks.begin) {
        const GateTask task(plan, tasks.begin);
        const Tile sums{task.slice, task.cols.begin, plan.tile.rows, static_cast<uint32_t>(task.cols.Size()),
                        plan.tile.pitch};
        gate.LoadHead(task.head, task.channels);
        gIn.Start(task.tokens, task.cols);
        dyIn.Start(task.tokens, task.cols);
        AscendC::Duplicate(aLogSums, 0.0f, sums.Count());
        AscendC::Duplicate(dtBiasSums, 0.0f, sums.Count());
        for (TileWalk walk(plan.tile, task.tokens, task.cols); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            gIn.Next(values, tile);
            dyIn.Next(gradient, tile);
            gate.Differentiate(gradient, values, aLogSums, scratch, tile);
            dgOut.Put(gradient, tile);
            AscendC::Add(dtBiasSums, dtBiasSums, gradient, tile.Count());
        }
        const Tile row = sums.WithRows({task.slice, task.slice + 1});
        if (plan.gate.dtBiasType != kAbsent) {
            AscendC::Duplicate(values, 0.0f, row.Count());
            AccumulateRows(values, dtBiasSums, sums);
            Store({ddtBias, width, kFloat32}, values, row, scratch);
        }
        if (plan.gate.aLogType != kAbsent) {
            AscendC::Duplicate(values, 0.0f, row.Count());
            AccumulateRows(values, aLogSums, sums);
            ReduceRows<Arithmetic::kAdd>(gradient, values, scratch, row);
            Store({daLog, plan.heads, kFloat32}, gradient,
                  {task.strip * plan.slices + task.slice, task.head, 1, 1, kPitchMultiple}, scratch);
        }
    }
}
