// total = sum(losses * weights) / divisor, where divisor is max(sum(counted), 1) for a mean, and otherwise 1.
//
// One vector core adds them all, in an order that only the row count decides.
#include "base.h"

extern "C" __global__ __aicore__ void mindspeed_loss_sum(GM_ADDR losses, GM_ADDR counted, GM_ADDR weights,
                                                         GM_ADDR total, GM_ADDR divisor, GM_ADDR workspace,
                                                         GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::LossSumTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader lossesIn(pipe, {losses, plan.rows, kFloat32}, plan.tile);
    TileReader weightsIn(pipe, {weights, plan.rows, plan.weightsType}, plan.tile);
    TileReader countedIn(pipe, {counted, plan.rows, plan.mean ? kFloat32 : kAbsent}, plan.tile);
    const Floats values = AllocateTile(pipe, plan.tile), other = AllocateTile(pipe, plan.tile);
    const Floats sums = AllocateTile(pipe, plan.tile), counts = AllocateTile(pipe, plan.tile);
    const Tile whole{0, 0, 1, plan.tile.cols, plan.tile.pitch}, one{0, 0, 1, 1, kPitchMultiple};

    const Range all{0, plan.rows};
    lossesIn.Start({0, 1}, all);
    weightsIn.Start({0, 1}, all);
    countedIn.Start({0, 1}, all);
    AscendC::Duplicate(sums, 0.0f, whole.Count());
    AscendC::Duplicate(counts, 0.0f, whole.Count());
    for (TileWalk walk(plan.tile, {0, 1}, all); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current();
        const int32_t count = tile.cols;
        lossesIn.Next(values, tile);
        if (weightsIn.Present()) {
            weightsIn.Next(other, tile);
            AscendC::Mul(values, values, other, count);
        }
        AscendC::Add(sums, sums, values, count);
        if (!countedIn.Present()) continue;
        countedIn.Next(other, tile);
        AscendC::Add(counts, counts, other, count);
    }
    ReduceRows<Arithmetic::kAdd>(values, sums, other, whole);
    ReduceRows<Arithmetic::kAdd>(sums, counts, other, whole);
    AscendC::Maxs(sums, sums, 1.0f, 1);
    AscendC::Div(values, values, sums, 1);
    Store({total, 1, kFloat32}, values, one, other);
    Store({divisor, 1, kFloat32}, sums, one, other);
}
