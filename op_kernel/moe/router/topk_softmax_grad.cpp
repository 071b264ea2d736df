// For each token, with c = sum(dweights * weights):
//
//   dx[ids] = weights * (dweights - c)
//   dx      = -c * softmax(x) for the other experts, or zero if the weights were renormalized
//
// Each vector core takes a slice of the tokens.
#include "base.h"

extern "C" __global__ __aicore__ void mindspeed_topk_softmax_grad(GM_ADDR logits, GM_ADDR weights, GM_ADDR ids,
                                                                  GM_ADDR dweights, GM_ADDR dlogits, GM_ADDR workspace,
                                                                  GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::TopKTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const TileShape chosenShape = ChosenShape(plan);
    TileReader logitsIn(pipe, {logits, plan.tile.cols, plan.renormalize ? kAbsent : plan.type}, plan.tile);
    TileReader weightsIn(pipe, {weights, plan.choice.k, kFloat32}, chosenShape);
    TileReader dweightsIn(pipe, {dweights, plan.choice.k, kFloat32}, chosenShape);
    TileReader idsIn(pipe, {ids, plan.choice.k, kFloat32}, chosenShape);
    TileWriter dlogitsOut(pipe, {dlogits, plan.tile.cols, plan.type}, plan.tile);
    const Floats dx = AllocateTile(pipe, plan.tile), scratch = AllocateTile(pipe, plan.tile);
    const Floats w = AllocateTile(pipe, chosenShape), dw = AllocateTile(pipe, chosenShape);
    const RowValues c(pipe, plan.tile), ofLogits(pipe, plan.tile);

    const Range tokens = CoreSlice(plan.tokens), cols{0, plan.tile.cols};
    weightsIn.Start(tokens, {0, plan.choice.k});
    dweightsIn.Start(tokens, {0, plan.choice.k});
    logitsIn.Start(tokens, cols);
    idsIn.Start(tokens, {0, plan.choice.k});
    for (TileWalk walk(plan.tile, tokens, cols); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current(), chosen = ChosenOf(tile, plan);
        weightsIn.Next(w, chosen);
        dweightsIn.Next(dw, chosen);
        AscendC::Mul(dx, dw, w, chosen.Count());
        c.Reduce<Arithmetic::kAdd>(dx, scratch, chosen);
        Elementwise<Arithmetic::kSub>(Full(dw, chosen), Full(dw, chosen), PerRow(c.Blocks()), chosen);
        AscendC::Mul(dw, dw, w, chosen.Count());

        if (logitsIn.Present()) {
            logitsIn.Next(dx, tile);
            ExpBelow(dx, ofLogits.Reduce<Arithmetic::kMax>(dx, scratch, tile), tile);
            const Floats& factors = ofLogits.Reduce<Arithmetic::kAdd>(dx, scratch, tile);
            const int32_t count = tile.rows * kBlockFloats;
            AscendC::Div(factors, c.Blocks(), factors, count);
            AscendC::Muls(factors, factors, -1.0f, count);
            Scale(dx, PerRow(factors), tile);
        } else {
            AscendC::Duplicate(dx, 0.0f, tile.Count());
        }

        idsIn.Next(scratch, chosen);
        PlaceChosen(dx, tile, dw, scratch, chosen);
        dlogitsOut.Put(dx, tile);
    }
}
