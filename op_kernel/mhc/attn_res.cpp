// For a token's sources x[i], which are its residual blocks and then its prefix sum, and w = norm_weight * proj_weight:
//
//   s[i] = x[i] . w / sqrt(mean(x[i]^2) + eps),    y = the sum over i of softmax(s)[i] * x[i]
//
// Each vector core takes a slice of the tokens, a band at a time. It reads a band twice, the second time from the L2
// cache: a token's sources do not fit the unified buffer.
#include "attn_res.h"

extern "C" __global__ __aicore__ void mindspeed_attn_res(GM_ADDR prefixSum, GM_ADDR blocks, GM_ADDR projWeight,
                                                         GM_ADDR normWeight, GM_ADDR y, GM_ADDR workspace,
                                                         GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::AttnResTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    SourceSoftmax softmax(pipe, plan, {prefixSum, blocks});
    const Floats sum = AllocateTile(pipe, plan.tile);

    softmax.LoadWeight(projWeight, normWeight);
    for (Range left = CoreSlice(plan.tokens); !left.Empty(); left.begin += plan.tile.rows) {
        const Range band = left.Within({left.begin, left.begin + plan.tile.rows});
        softmax.Run(band, {nullptr, 0, kAbsent}, sum);
        for (TileWalk walk = softmax.Strips(band); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            AscendC::Duplicate(sum, 0.0f, tile.Count());
            for (uint32_t source = 0; source <= plan.blocks; ++source) {
                softmax.Read(source, tile);
                Elementwise<Arithmetic::kMulAdd>(Full(sum, tile), Full(softmax.x, tile),
                                                 softmax.Factors(softmax.probs, source, tile), tile);
            }
            softmax.io.Write({y, plan.cols, plan.type}, sum, tile);
        }
    }
}
