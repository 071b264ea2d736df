// For each token, the gradient of the logarithm of a chosen expert's score is
//
//   u[ids] = weights * (dweights - c),    c = sum(dweights * weights / scale) if renormalized, and otherwise zero
//
// and u is zero for the others. Then dx is u * sigmoid(-x) for the sigmoid, u - softmax(x) * sum(u) for the softmax,
// and u * sigmoid(x) / (2 * softplus(x)) for sqrt(softplus). Each vector core takes a slice of the tokens.
#include "../../common/vector/activation.h"
#include "base.h"

extern "C" __global__ __aicore__ void mindspeed_biased_topk_grad(GM_ADDR logits, GM_ADDR weights, GM_ADDR ids,
                                                                 GM_ADDR dweights, GM_ADDR dlogits, GM_ADDR workspace,
                                                                 GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::BiasedTopKTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const TopKTiling& router = plan.router;
    const TileShape chosenShape = ChosenShape(router);
    const Range tokens = CoreSlice(router.tokens), experts{0, router.tile.cols}, k{0, router.choice.k};
    TileReader logitsIn(pipe, {logits, experts.end, router.type}, router.tile);
    TileReader weightsIn(pipe, {weights, k.end, kFloat32}, chosenShape);
    TileReader dweightsIn(pipe, {dweights, k.end, kFloat32}, chosenShape);
    TileReader idsIn(pipe, {ids, k.end, kFloat32}, chosenShape);
    TileWriter dlogitsOut(pipe, {dlogits, experts.end, router.type}, router.tile);
    const Floats x = AllocateTile(pipe, router.tile), dx = AllocateTile(pipe, router.tile);
    Floats scratch[kSoftplusScratchTiles];
    for (uint32_t i = 0; i < (plan.score == kSqrtSoftplusScore ? kSoftplusScratchTiles : 1); ++i)
        scratch[i] = AllocateTile(pipe, router.tile);
    const Floats w = AllocateTile(pipe, chosenShape), u = AllocateTile(pipe, chosenShape);
    const RowValues rows(pipe, router.tile);

    weightsIn.Start(tokens, k);
    dweightsIn.Start(tokens, k);
    idsIn.Start(tokens, k);
    logitsIn.Start(tokens, experts);
    for (TileWalk walk(router.tile, tokens, experts); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current(), chosen = ChosenOf(tile, router);
        weightsIn.Next(w, chosen);
        dweightsIn.Next(u, chosen);
        if (router.renormalize && plan.scale != 0.0f) {
            // A division gives a lone expert a share of exactly 1, and so no gradient.
            AscendC::Duplicate(x, plan.scale, chosen.Count());
            AscendC::Div(x, w, x, chosen.Count());
            AscendC::Mul(x, x, u, chosen.Count());
            const Floats& c = rows.Reduce<Arithmetic::kAdd>(x, dx, chosen);
            Elementwise<Arithmetic::kSub>(Full(u, chosen), Full(u, chosen), PerRow(c), chosen);
        }
        AscendC::Mul(u, u, w, chosen.Count());
        AscendC::Duplicate(dx, 0.0f, tile.Count());
        idsIn.Next(w, chosen);
        PlaceChosen(dx, tile, u, w, chosen);

        logitsIn.Next(x, tile);
        if (plan.score == kSoftmaxScore) {
            Softmax(x, rows, scratch[0], tile);
            Scale(x, PerRow(rows.Reduce<Arithmetic::kAdd>(u, scratch[0], chosen)), tile);
            AscendC::Sub(dx, dx, x, tile.Count());
        } else if (plan.score == kSigmoidScore) {
            TimesSigmoid(dx, x, scratch[0], tile.Count(), -1.0f);
        } else {
            // Well above this bound the factor has settled at a half. Far below it, it would be 0 / 0.
            AscendC::Maxs(x, x, -20.0f, tile.Count());
            TimesSigmoid(dx, x, scratch[0], tile.Count());
            Softplus(x, scratch, tile.Count());
            AscendC::Muls(x, x, 2.0f, tile.Count());
            AscendC::Div(dx, dx, x, tile.Count());
        }
        dlogitsOut.Put(dx, tile);
    }
}
