// With x, w and s as in the forward, p = softmax(s), r[i] = sqrt(mean(x[i]^2) + eps) and g[i] = dy . x[i]:
//
//   a[i]  = p[i] * (g[i] - sum(p * g)) / r[i]
//   dx[i] = p[i] * dy + a[i] * w - a[i] * s[i] / (r[i] * cols) * x[i]
//   dw    = the sum over tokens and sources of a[i] * x[i],    dproj = dw * norm_weight,    dnorm = dw * proj_weight
//
// Each vector core takes a slice of the tokens, and writes one row of partial gradients for each weight.
#include "attn_res.h"

namespace mindspeed_ops {

// Turns the table of g into that of a, and the table of s into the factor of x.
__aicore__ __inline__ void ToFactors(const SourceSoftmax& softmax, float inverseCols) {
    const int32_t size = softmax.table.Count();
    const Floats &a = softmax.upstreamDots, products = softmax.probs[size];
    // Where one source has nearly all the weight, the first difference is mostly its rounding. The second removes that.
    for (int32_t pass = 0; pass < 2; ++pass) {
        AscendC::Mul(products, softmax.probs, a, size);
        softmax.Across<Arithmetic::kSub>(a, a, softmax.Fold<Arithmetic::kAdd>(products, 0.0f));
    }
    AscendC::Mul(a, a, softmax.probs, size);
    AscendC::Div(a, a, softmax.rms, size);
    AscendC::Mul(softmax.scores, softmax.scores, a, size);
    AscendC::Div(softmax.scores, softmax.scores, softmax.rms, size);
    AscendC::Muls(softmax.scores, softmax.scores, -inverseCols, size);
}

__aicore__ __inline__ void AddScaled(const Floats& sum, const Floats& values, const Operand& factors,
                                     const Tile& tile) {
    Elementwise<Arithmetic::kMulAdd>(Full(sum, tile), Full(values, tile), factors, tile);
}

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_attn_res_grad(GM_ADDR prefixSum, GM_ADDR blocks, GM_ADDR projWeight,
                                                              GM_ADDR normWeight, GM_ADDR dy, GM_ADDR dprefixSum,
                                                              GM_ADDR dblocks, GM_ADDR dproj, GM_ADDR dnorm,
                                                              GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::AttnResTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    SourceSoftmax softmax(pipe, plan, {prefixSum, blocks});
    const Matrix dyMatrix{dy, plan.cols, plan.type};
    const Floats upstream = AllocateTile(pipe, plan.tile), dx = AllocateTile(pipe, plan.tile);
    const Floats dweight = AllocateFloats(pipe, plan.weightFloats);

    softmax.LoadWeight(projWeight, normWeight);
    AscendC::Duplicate(dweight, 0.0f, plan.weightFloats);
    for (Range left = CoreSlice(plan.tokens); !left.Empty(); left.begin += plan.tile.rows) {
        const Range band = left.Within({left.begin, left.begin + plan.tile.rows});
        softmax.Run(band, dyMatrix, upstream);
        ToFactors(softmax, plan.inverseCols);
        for (TileWalk walk = softmax.Strips(band); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            if (tile.cols < plan.cols) softmax.io.Read(upstream, dyMatrix, tile);
            for (uint32_t source = 0; source <= plan.blocks; ++source) {
                softmax.Read(source, tile);
                Elementwise<Arithmetic::kMul>(Full(dx, tile), Full(upstream, tile),
                                              softmax.Factors(softmax.probs, source, tile), tile);
                const Operand a = softmax.Factors(softmax.upstreamDots, source, tile);
                AddScaled(dx, softmax.weight[tile.col], a, tile);
                AddScaled(dweight[tile.col], softmax.x, a, tile);
                AddScaled(dx, softmax.x, softmax.Factors(softmax.scores, source, tile), tile);
                softmax.io.Write(Sources{dprefixSum, dblocks}.At(source, plan), dx, tile);
            }
        }
    }

    for (uint32_t row = 1; row < plan.tile.rows; ++row)
        AscendC::Add(dweight, dweight, dweight[row * plan.tile.pitch], plan.tile.cols);
    const int64_t slice = AscendC::GetBlockIdx();
    for (TileWalk walk = softmax.Strips({0, 1}); !walk.Done(); walk.Advance()) {
        const Tile strip = walk.Current();
        for (int32_t forNorm = 0; forNorm < 2; ++forNorm) {
            softmax.io.Read(dx, {forNorm ? projWeight : normWeight, plan.cols, plan.weightType}, strip);
            AscendC::Mul(dx, dx, dweight[strip.col], strip.cols);
            softmax.io.Write({forNorm ? dnorm : dproj, plan.cols, kFloat32}, dx, strip.WithRows({slice, slice + 1}));
        }
    }
}
