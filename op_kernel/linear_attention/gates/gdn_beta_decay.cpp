// The gates of the delta rule, on the vector cores. For b and a of [tokens, heads]:
//
//   beta = sigmoid(b)
//   g    = -exp(A_log) * softplus(a + dt_bias)
//
// Each core takes a slice of the tokens.
#include "../../common/vector/lanes.h"
#include "../../common/vector/stream.h"
#include "maths.h"

extern "C" __global__ __aicore__ void mindspeed_gdn_beta_decay(GM_ADDR b, GM_ADDR a, GM_ADDR aLog, GM_ADDR dtBias,
                                                               GM_ADDR beta, GM_ADDR g, GM_ADDR workspace,
                                                               GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::GatesTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader bIn(pipe, {b, plan.cols, plan.type}, plan.tile);
    TileReader aIn(pipe, {a, plan.cols, plan.type}, plan.tile);
    TileWriter betaOut(pipe, {beta, plan.cols, plan.type}, plan.tile);
    TileWriter gOut(pipe, {g, plan.cols, kFloat32}, plan.tile);
    const Floats values = AllocateTile(pipe, plan.tile);
    DeltaGates gates(pipe, plan.tile, {aLog, plan.heads, plan.aLogType}, {dtBias, plan.heads, plan.dtBiasType});

    const Range rows = CoreSlice(plan.rows);
    for (int64_t strip = 0; strip < CountStrips(plan.cols, plan.tile.cols); ++strip) {
        const Range cols = StripAt(strip, plan.cols, plan.tile.cols);
        const Range heads = cols.Within({0, plan.heads});
        gates.LoadHeads(heads, plan.rowTokens);
        bIn.Start(rows, cols);
        aIn.Start(rows, cols);
        for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            bIn.Next(values, tile);
            gates.ToBeta(values, tile);
            betaOut.Put(values, tile);
            aIn.Next(values, tile);
            gates.AddBias(values, tile);
            gates.ToLogDecay(values, tile);
            gOut.Put(values, tile);
        }
    }
}
