// The gradients of mhc_post, on the vector cores:
//
//   dx[i] = the sum over j of res[i, j] * dy[j]        dres[i, j] = x[i] . dy[j]        with x and res
//   dh    = the sum over j of post[j] * dy[j]                                           with post
//                                                      dpost[j]   = h . dy[j]           always
//
// The last line alone also gives the gradient of a collapse's weights. Each core takes a slice of the tokens.
#include "streams.h"

extern "C" __global__ __aicore__ void mindspeed_mhc_post_grad(GM_ADDR dy, GM_ADDR h, GM_ADDR x, GM_ADDR res,
                                                              GM_ADDR post, GM_ADDR dx, GM_ADDR dh, GM_ADDR dres,
                                                              GM_ADDR dpost, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::MhcPostTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const uint32_t n = plan.tile.rows, pitch = plan.tile.pitch;
    const FloatType xType = plan.hasRes ? plan.type : kAbsent;
    const TileShape resShape{1, n * n, RoundUp(n * n, kPitchMultiple), 1}, postShape{1, n, kPitchMultiple, 1};
    TileReader dyIn(pipe, {dy, plan.hidden, plan.type}, plan.tile);
    TileReader hIn(pipe, {h, plan.hidden, plan.type}, OneRow(plan.tile, 1));
    TileReader xIn(pipe, {x, plan.hidden, xType}, plan.tile);
    TileWriter dxOut(pipe, {dx, plan.hidden, xType}, OneRow(plan.tile, 2));
    TileWriter dhOut(pipe, {dh, plan.hidden, plan.hasPost ? plan.type : kAbsent}, OneRow(plan.tile, 1));
    TileWriter dresOut(pipe, {dres, n * n, plan.hasRes ? kFloat32 : kAbsent}, resShape);
    TileWriter dpostOut(pipe, {dpost, n, kFloat32}, postShape);
    // In this order, operands that meet mostly lie in different banks.
    const Floats sum = AllocateTile(pipe, OneRow(plan.tile, 1));
    const Floats gradients = AllocateTile(pipe, plan.tile);
    // h, and then the streams of x.
    const uint32_t sourceRows = 1 + plan.hasRes * n;
    const Floats sources = AllocateFloats(pipe, sourceRows * pitch);
    const Floats dots = AllocateFloats(pipe, sourceRows * n * kRepeatFloats);
    float resWeights[kMaxStreams * kMaxStreams];
    float postWeights[kMaxStreams];

    const Range tokens = CoreSlice(plan.tokens), cols{0, plan.hidden};
    dyIn.Start(StreamRows(tokens, n), cols);
    hIn.Start(tokens, cols);
    xIn.Start(StreamRows(tokens, n), cols);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        if (plan.hasPost) ReadWeights(postWeights, post, token, n);
        if (plan.hasRes) ReadWeights(resWeights, res, token, n * n);
        AscendC::Duplicate(dots, 0.0f, static_cast<int32_t>(sourceRows * n * kRepeatFloats));
        for (TileWalk walk(plan.tile, StreamRows({token, token + 1}, n), cols); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            dyIn.Next(gradients, tile);
            hIn.Next(sources, RowOf(tile, token));
            if (plan.hasRes) xIn.Next(sources[pitch], tile);
            for (uint32_t row = 0; row < sourceRows; ++row) {
                for (uint32_t j = 0; j < n; ++j)
                    AccumulateDot(dots[(row * n + j) * kRepeatFloats], sources[row * pitch], gradients[j * pitch], sum,
                                  tile.cols);
                if (row > 0) {
                    WeightedSum(sum, gradients, tile, resWeights + (row - 1) * n);
                    dxOut.Put(sum, RowOf(tile, tile.row + row - 1));
                } else if (plan.hasPost) {
                    WeightedSum(sum, gradients, tile, postWeights);
                    dhOut.Put(sum, RowOf(tile, token));
                }
            }
        }
        SumLanes(sum, dots, n);
        dpostOut.Put(sum, {token, 0, 1, n, postShape.pitch});
        if (!plan.hasRes) continue;
        SumLanes(sum, dots[n * kRepeatFloats], n * n);
        dresOut.Put(sum, {token, 0, 1, n * n, resShape.pitch});
    }
}
