// The gradients of the delta rule's gates, on the vector cores. With z = a + dt_bias:
//
//   db = dbeta * sigmoid'(b)                  dA_log   = the sum over the tokens of dg * g
//   da = dg * -exp(A_log) * sigmoid(z)        ddt_bias = the sum over the tokens of da
//
// Each core takes a slice of the tokens, and writes its own row of each sum.
#include "../../common/vector/lanes.h"
#include "../../common/vector/stream.h"
#include "maths.h"

extern "C" __global__ __aicore__ void mindspeed_gdn_beta_decay_grad(GM_ADDR b, GM_ADDR a, GM_ADDR aLog, GM_ADDR dtBias,
                                                                    GM_ADDR g, GM_ADDR dbeta, GM_ADDR dg, GM_ADDR db,
                                                                    GM_ADDR da, GM_ADDR daLog, GM_ADDR ddtBias,
                                                                    GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::GatesTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileReader bIn(pipe, {b, plan.cols, plan.type}, plan.tile);
    TileReader dbetaIn(pipe, {dbeta, plan.cols, plan.type}, plan.tile);
    TileReader dgIn(pipe, {dg, plan.cols, kFloat32}, plan.tile);
    TileReader gIn(pipe, {g, plan.cols, kFloat32}, plan.tile);
    TileReader aIn(pipe, {a, plan.cols, plan.type}, plan.tile);
    TileWriter dbOut(pipe, {db, plan.cols, plan.type}, plan.tile);
    TileWriter daOut(pipe, {da, plan.cols, plan.type}, plan.tile);
    const Floats values = AllocateTile(pipe, plan.tile);
    const Floats gradient = AllocateTile(pipe, plan.tile);
    const Floats aLogSums = AllocateFloats(pipe, plan.tile.pitch);
    const Floats dtBiasSums = AllocateFloats(pipe, plan.tile.pitch);
    DeltaGates gates(pipe, plan.tile, {aLog, plan.heads, plan.aLogType}, {dtBias, plan.heads, plan.dtBiasType});

    const Range rows = CoreSlice(plan.rows);
    for (int64_t strip = 0; strip < CountStrips(plan.cols, plan.tile.cols); ++strip) {
        const Range cols = StripAt(strip, plan.cols, plan.tile.cols);
        const Range heads = cols.Within({0, plan.heads});
        const Tile sums{AscendC::GetBlockIdx(), heads.begin, 1, static_cast<uint32_t>(heads.Size()), plan.tile.pitch};
        gates.LoadHeads(heads, plan.rowTokens);
        bIn.Start(rows, cols);
        dbetaIn.Start(rows, cols);
        dgIn.Start(rows, cols);
        gIn.Start(rows, cols);
        aIn.Start(rows, cols);
        AscendC::Duplicate(aLogSums, 0.0f, sums.Count());
        AscendC::Duplicate(dtBiasSums, 0.0f, sums.Count());
        for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            bIn.Next(values, tile);
            dbetaIn.Next(gradient, tile);
            gates.TimesSigmoidSlope(gradient, values, tile);
            dbOut.Put(gradient, tile);

            dgIn.Next(gradient, tile);
            gIn.Next(values, tile);
            AscendC::Mul(values, values, gradient, tile.Count());
            AccumulateRows(aLogSums, values, tile);

            aIn.Next(values, tile);
            gates.AddBias(values, tile);
            gates.TimesRate(gradient, tile);
            gates.TimesSoftplusSlope(gradient, values, tile);
            daOut.Put(gradient, tile);
            AccumulateRows(dtBiasSums, gradient, tile);
        }
        for (uint32_t token = 1; token < plan.rowTokens; ++token) {
            AscendC::Add(aLogSums, aLogSums, aLogSums[token * sums.cols], static_cast<int32_t>(sums.cols));
            AscendC::Add(dtBiasSums, dtBiasSums, dtBiasSums[token * sums.cols], static_cast<int32_t>(sums.cols));
        }
        Store({daLog, plan.heads, kFloat32}, aLogSums, sums, values);
        Store({ddtBias, plan.heads, kFloat32}, dtBiasSums, sums, values);
    }
}
