// The loss over a sharded vocabulary, from each share's maximum, sum and picked logit for each row:
//
//   m = max(m_i),    s = sum(s_i * exp(m_i - m)),    loss = ((m - sum(picked_i)) + ln(s)) * counted
//
// `shares` is [ranks, 3, rows]. They are merged in order, so every rank gets the same bits. Each vector core takes a
// slice of the rows.
#include "batch.h"

extern "C" __global__ __aicore__ void mindspeed_loss_merge(GM_ADDR shares, GM_ADDR counted, GM_ADDR losses,
                                                           GM_ADDR stats, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::LossMergeTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    constexpr int32_t count = kBatchRows;
    const Floats maxima = AllocateFloats(pipe, 3 * count), sums = maxima[count], picked = maxima[2 * count];
    const Floats share = AllocateFloats(pipe, 3 * count), staging = AllocateFloats(pipe, 3 * count);
    const Floats raised = AllocateFloats(pipe, count);
    const auto rowsOf = Matrix{shares, plan.rows, kFloat32};

    for (TileWalk walk = Batches(plan.rows, 3); !walk.Done(); walk.Advance()) {
        const Tile batch = walk.Current(), row = batch.WithRows({0, 1});
        AscendC::Duplicate(maxima, float{kLowestLogit}, count);
        AscendC::Duplicate(sums, 0.0f, 2 * count);
        for (int64_t rank = 0; rank < plan.ranks; ++rank) {
            Load(share, rowsOf.From(3 * rank, 0), batch, staging);
            AscendC::Max(raised, maxima, share, count);
            AscendC::Sub(maxima, maxima, raised, count);
            AscendC::Exp(maxima, maxima, count);
            AscendC::Mul(sums, sums, maxima, count);
            AscendC::Sub(share, share, raised, count);
            AscendC::Exp(share, share, count);
            AscendC::MulAddDst(sums, share, share[count], count);
            AscendC::Add(picked, picked, share[2 * count], count);
            CopyFloats(maxima, raised, count);
        }
        ToLosses(picked, maxima, raised);
        Load(share, {counted, plan.rows, kFloat32}, row, staging);
        AscendC::Mul(picked, picked, share, count);
        Store({losses, plan.rows, kFloat32}, picked, row, staging);
        Store({stats, plan.rows, kFloat32}, maxima, batch.WithRows({0, 2}), staging);
    }
}
