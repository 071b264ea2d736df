// y[j] = post[j] * h + the sum over i of res[i, j] * x[i], for each token's streams x [N, D], on the vector cores.
//
// Without res, that sum is x[j]. Each core takes a slice of the tokens.
#include "streams.h"

extern "C" __global__ __aicore__ void mindspeed_mhc_post(GM_ADDR x, GM_ADDR h, GM_ADDR res, GM_ADDR post, GM_ADDR y,
                                                         GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::MhcPostTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const uint32_t n = plan.tile.rows;
    TileReader xIn(pipe, {x, plan.hidden, plan.type}, plan.tile);
    TileReader hIn(pipe, {h, plan.hidden, plan.type}, OneRow(plan.tile, 1));
    TileWriter yOut(pipe, {y, plan.hidden, plan.type}, OneRow(plan.tile, 2));
    const Floats streams = AllocateFloats(pipe, n * plan.tile.pitch);
    const Floats branch = AllocateTile(pipe, OneRow(plan.tile, 1));
    const Floats sum = AllocateFloats(pipe, plan.tile.pitch);
    float resWeights[kMaxStreams * kMaxStreams];
    float postWeights[kMaxStreams];

    const Range tokens = CoreSlice(plan.tokens), cols{0, plan.hidden};
    xIn.Start(StreamRows(tokens, n), cols);
    hIn.Start(tokens, cols);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        ReadWeights(postWeights, post, token, n);
        if (plan.hasRes) ReadWeights(resWeights, res, token, n * n);
        for (TileWalk walk(plan.tile, StreamRows({token, token + 1}, n), cols); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            xIn.Next(streams, tile);
            hIn.Next(branch, RowOf(tile, token));
            for (uint32_t j = 0; j < n; ++j) {
                WeightedSum(sum, branch, RowOf(tile, token), postWeights + j);
                if (plan.hasRes) {
                    WeightedSum(sum, streams, tile, resWeights + j, n, true);
                } else {
                    AscendC::Add(sum, sum, streams[j * tile.pitch], static_cast<int32_t>(tile.cols));
                }
                yOut.Put(sum, RowOf(tile, tile.row + j));
            }
        }
    }
}
