// ids = the k largest of each row of the logits x [tokens, experts], the lower expert first in a tie, and with m =
// max(x):
//
//   weights = exp(x[ids] - m) / s,    positions[t, j] = j * tokens + t
//
// s sums exp(x - m) over all experts, or over the chosen ones to renormalize. Sorting is the slow unit. Among many
// experts, the k best lie in the k blocks of eight with the highest maxima, so only the maxima and those blocks are
// sorted. Each vector core takes a slice of the tokens.
#include "choice.h"

namespace mindspeed_ops {

class TopKSoftmax {
public:
    __aicore__ __inline__ TopKSoftmax(AscendC::TPipe& pipe, const TopKSoftmaxTiling& tiling, GM_ADDR logits,
                                      GM_ADDR weights, GM_ADDR ids, GM_ADDR positions)
        : plan_(tiling.router),
          choice_(pipe, plan_),
          values_(AllocateTile(pipe, plan_.tile)),
          chosen_(AllocateTile(pipe, ChosenShape(plan_))),
          maxima_(pipe, plan_.tile),
          sums_(pipe, plan_.tile),
          logitsIn_(pipe, {logits, plan_.tile.cols, plan_.type}, plan_.tile),
          weightsOut_(pipe, {weights, plan_.choice.k, kFloat32}, ChosenShape(plan_)),
          idsOut_(pipe, {ids, plan_.choice.k, kFloat32}, ChosenShape(plan_)),
          positionsOut_(pipe, {positions, plan_.choice.k, tiling.positionsType}, ChosenShape(plan_)) {
        if (choice_.Grouped()) padding_.Init(pipe, plan_.tile, values_);
        if (positionsOut_.Present()) positions_ = MakeGrid(pipe, ChosenShape(plan_), 1, plan_.tokens);
    }

    __aicore__ __inline__ void Process() {
        const Range tokens = CoreSlice(plan_.tokens), experts{0, plan_.tile.cols};
        logitsIn_.Start(tokens, experts);
        for (TileWalk walk(plan_.tile, tokens, experts); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            logitsIn_.Next(values_, tile);
            Choose(tile);
            SoftmaxOfChosen(tile);
            Write(ChosenOf(tile, plan_));
        }
    }

private:
    __aicore__ __inline__ void Choose(const Tile& tile) {
        const Floats& ranks = choice_.Ranks();
        // The sum turns -0 into +0.
        AscendC::Adds(ranks, values_, 0.0f, tile.Count());
        padding_.Apply(ranks, tile.rows);
        choice_.RemoveNan(ranks, tile.Count());
        if (choice_.Grouped())
            AscendC::BlockReduceMax(choice_.Lists(), ranks, tile.Count() / kRepeatFloats, kRepeatFloats, 1, 1, 8);
        choice_.Choose(tile.rows);
    }

    __aicore__ __inline__ void SoftmaxOfChosen(const Tile& tile) {
        const Tile chosen = ChosenOf(tile, plan_);
        const Floats& scratch = choice_.Ranks();
        choice_.Take(chosen_, values_, chosen);
        // The maximum is among the chosen, but a NaN is not. One of the two reductions reads the whole row to find it.
        maxima_.Reduce<Arithmetic::kMax>(plan_.renormalize ? values_ : chosen_, scratch,
                                         plan_.renormalize ? tile : chosen);
        ExpBelow(chosen_, maxima_.Blocks(), chosen);
        if (!plan_.renormalize) ExpBelow(values_, maxima_.Blocks(), tile);
        sums_.Reduce<Arithmetic::kAdd>(plan_.renormalize ? chosen_ : values_, scratch,
                                       plan_.renormalize ? chosen : tile);
        Divide(chosen_, sums_.Blocks(), chosen);
    }

    __aicore__ __inline__ void Write(const Tile& chosen) {
        weightsOut_.Put(chosen_, chosen);
        choice_.TakeIds(chosen_, chosen);
        idsOut_.Put(chosen_, chosen);
        if (!positionsOut_.Present()) return;
        AscendC::Adds(chosen_.ReinterpretCast<int32_t>(), positions_, static_cast<int32_t>(chosen.row), chosen.Count());
        positionsOut_.Put(chosen_, chosen);
    }

    const TopKTiling& plan_;
    ExpertChoice choice_;
    const Floats values_, chosen_;
    const RowValues maxima_, sums_;
    TileReader logitsIn_;
    TileWriter weightsOut_, idsOut_, positionsOut_;
    Padding padding_;
    Integers positions_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_topk_softmax(GM_ADDR logits, GM_ADDR weights, GM_ADDR ids,
                                                             GM_ADDR positions, GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::TopKSoftmaxTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::TopKSoftmax kernel(pipe, plan, logits, weights, ids, positions);
    kernel.Process();
}
