// For each row of the logits x [tokens, experts], with s = sigmoid(x), softmax(x) or sqrt(softplus(x)):
//
//   ids     = the k largest of s + bias, within the groups whose two largest sum highest
//   weights = scale * s[ids], over sum(s[ids]) + 1e-20 to renormalize
//
// The lower expert or group wins a tie. Each vector core takes a slice of the tokens.
#include "../../common/vector/activation.h"
#include "choice.h"

namespace mindspeed_ops {

// Ranks each group by the sum of its two best experts.
class GroupScorer {
public:
    __aicore__ __inline__ GroupScorer(AscendC::TPipe& pipe, const BiasedTopKTiling& tiling, const ExpertChoice& choice)
        : plan_(tiling.router.choice), choice_(choice), twoBest_{tiling.memberPitch, 2} {
        if (!choice.Grouped()) return;
        const TileShape& tile = tiling.router.tile;
        const TileShape members{plan_.groups, plan_.groupSize, twoBest_.pitch, 1};
        memberPlaces_ = AllocateRepeats(pipe, tile.rows * Lanes()).ReinterpretCast<int32_t>();
        FillGrid(memberPlaces_, members, plan_.groupSize * sizeof(float), sizeof(float));
        Continue(memberPlaces_, Lanes(), tile.pitch * sizeof(float), tile.rows * Lanes());
        padding_.Init(pipe, {tile.rows * plan_.groups, members.cols, members.pitch, 1}, choice.Entries());
        const int32_t listBytes = twoBest_.ListBytes();
        bests_ = MakeGrid(pipe, {tile.rows, plan_.groups, plan_.groupPitch, 1}, plan_.groups * listBytes, listBytes);
        seconds_ = AllocateRepeats(pipe, tile.rows * plan_.groupPitch);
    }

    __aicore__ __inline__ void Run(uint32_t rows) const {
        const Floats &lists = choice_.Lists(), &entries = choice_.Entries();
        const int32_t count = rows * plan_.groupPitch;
        Pick(lists, choice_.Ranks(), memberPlaces_, 0, rows * Lanes());
        padding_.Apply(lists, rows * plan_.groups);
        twoBest_.Run(entries, lists, memberPlaces_.ReinterpretCast<float>(), lists, rows * plan_.groups);
        Pick(lists, entries, bests_, kScoreField, count);
        Pick(seconds_, entries, bests_, kEntryBytes + kScoreField, count);
        AscendC::Add(lists, lists, seconds_, count);
        choice_.RemoveNan(lists, count);
    }

private:
    // A token's padded groups take this many lanes.
    __aicore__ __inline__ int32_t Lanes() const { return plan_.groups * twoBest_.pitch; }

    const ChoicePlan& plan_;
    const ExpertChoice& choice_;
    const Ranking twoBest_;
    Integers memberPlaces_, bests_;
    Floats seconds_;
    Padding padding_;
};

// This changes x in place.
__aicore__ __inline__ void ToScores(const Floats& x, RouterScore score, const ExpertChoice& choice,
                                    const RowValues& rows, const Tile& tile) {
    const int32_t count = tile.Count();
    const Floats scratch[] = {choice.Ranks(), choice.Entries(), choice.Lists()};
    if (score == kSoftmaxScore) return Softmax(x, rows, scratch[0], tile);
    if (score == kSqrtSoftplusScore) {
        Softplus(x, scratch, count);
        return AscendC::Sqrt(x, x, count);
    }
    AscendC::Muls(x, x, -1.0f, count);
    AscendC::Exp(x, x, count);
    AscendC::Adds(x, x, 1.0f, count);
    AscendC::Duplicate(scratch[0], 1.0f, count);
    AscendC::Div(x, scratch[0], x, count);
}

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_biased_topk(GM_ADDR logits, GM_ADDR bias, GM_ADDR weights, GM_ADDR ids,
                                                            GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::BiasedTopKTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const TopKTiling& router = plan.router;
    ExpertChoice choice(pipe, router);
    const GroupScorer groups(pipe, plan, choice);
    TileReader logitsIn(pipe, {logits, router.tile.cols, router.type}, router.tile);
    TileWriter weightsOut(pipe, {weights, router.choice.k, kFloat32}, ChosenShape(router));
    TileWriter idsOut(pipe, {ids, router.choice.k, kFloat32}, ChosenShape(router));
    const Floats scores = AllocateTile(pipe, router.tile), taken = AllocateTile(pipe, ChosenShape(router));
    const Floats biases = AllocateFloats(pipe, router.tile.pitch);
    const RowValues rows(pipe, router.tile);

    const Range tokens = CoreSlice(router.tokens), experts{0, router.tile.cols};
    logitsIn.Start(tokens, experts);
    if (plan.biasType == kAbsent) {
        AscendC::Duplicate(biases, 0.0f, router.tile.pitch);
    } else {
        Load(biases, {bias, experts.end, plan.biasType}, {0, 0, 1, router.tile.cols, router.tile.pitch}, scores);
    }
    for (TileWalk walk(router.tile, tokens, experts); !walk.Done(); walk.Advance()) {
        const Tile tile = walk.Current(), chosen = ChosenOf(tile, router);
        logitsIn.Next(scores, tile);
        ToScores(scores, plan.score, choice, rows, tile);
        Elementwise<Arithmetic::kAdd>(Full(choice.Ranks(), tile), Full(scores, tile), EachRow(biases), tile);
        choice.RemoveNan(choice.Ranks(), tile.Count());
        if (choice.Grouped()) groups.Run(tile.rows);
        choice.Choose(tile.rows);

        choice.Take(taken, scores, chosen);
        if (router.renormalize) {
            const Floats& sums = rows.Reduce<Arithmetic::kAdd>(taken, scores, chosen);
            AscendC::Adds(sums, sums, 1e-20f, tile.rows * kBlockFloats);
            Divide(taken, sums, chosen);
        }
        AscendC::Muls(taken, taken, plan.scale, chosen.Count());
        weightsOut.Put(taken, chosen);
        choice.TakeIds(taken, chosen);
        idsOut.Put(taken, chosen);
    }
}
