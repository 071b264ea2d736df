// ids = the k largest of each token's logits x, the lower expert first in a tie, and with m = max(x):
//
//   weights = exp(x[ids] - m) / s,    positions[t, j] = j * tokens + t
//
// s sums exp(x - m) over all experts, or over the chosen ones to renormalize. Sorting is the slow unit, so each run of
// 32 experts is sorted once, and only the best of each run go on to be merged. Each vector core takes a slice of the
// tokens.
#include "common/select.h"
#include "topk/base.h"

namespace mindspeed_ops {

// dst[row, col] = row * rowStep + col * colStep. The filled part doubles at each step.
__aicore__ __inline__ void FillSteps(const Integers& dst, const TileShape& shape, int32_t rowStep, int32_t colStep) {
    const int32_t pitch = shape.pitch, rows = shape.rows, block = kBlockFloats;
    for (int32_t col = 0; col < block; ++col)
        dst.SetValue(col, col < static_cast<int32_t>(shape.cols) ? col * colStep : 0);
    for (int32_t done = block; done < static_cast<int32_t>(shape.cols); done *= 2)
        AscendC::Adds(dst[done], dst, done * colStep, done);
    for (int32_t done = 1; done < rows; done *= 2) {
        AscendC::Adds(dst[done * pitch], dst, done * rowStep, Least(done, rows - done) * pitch);
    }
}

class TopKSoftmax {
public:
    // Sort32 needs its operands on 256 bytes, so they come first.
    __aicore__ __inline__ TopKSoftmax(AscendC::TPipe& pipe, const TopKTiling& plan, GM_ADDR logits, GM_ADDR weights,
                                      GM_ADDR ids, GM_ADDR positions)
        : plan_(plan),
          size_(RoundUp(plan.tile.rows * plan.tile.pitch, kRepeatFloats)),
          kept_(RoundUp(plan.k, kBlockFloats / 2)),
          entries_(AllocateFloats(pipe, 2 * size_)),
          experts_(AllocateFloats(pipe, size_).ReinterpretCast<int32_t>()),
          values_(AllocateFloats(pipe, 2 * size_ + kBankSkewFloats)),
          scores_(values_[size_ + kBankSkewFloats]),
          isExpert_(AllocateBits(pipe, size_)),
          isNumber_(AllocateBits(pipe, size_)),
          chosen_(AllocateTile(pipe, ChosenShape(plan))),
          offsets_(AllocateTile(pipe, ChosenShape(plan)).ReinterpretCast<int32_t>()),
          positions_(AllocateTile(pipe, ChosenShape(plan)).ReinterpretCast<int32_t>()),
          maxima_(pipe, plan.tile),
          sums_(pipe, plan.tile),
          logitsIn_(pipe, {logits, plan.tile.cols, plan.type}, plan.tile),
          weightsOut_(pipe, {weights, plan.k, kFloat32}, ChosenShape(plan)),
          idsOut_(pipe, {ids, plan.k, kFloat32}, ChosenShape(plan)),
          positionsOut_(pipe, {positions, plan.k, plan.positionsType}, ChosenShape(plan)) {}

    __aicore__ __inline__ void Process() {
        const Range tokens = CoreSlice(plan_.tokens), experts{0, plan_.tile.cols};
        logitsIn_.Start(tokens, experts);
        FillTables();
        for (TileWalk walk(plan_.tile, tokens, experts); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            logitsIn_.Next(values_, tile);
            SortRuns(tile);
            maxima_.Reduce<Arithmetic::kMax>(values_, scores_, tile);
            if (!plan_.renormalize) {
                ExpBelow(values_, maxima_.Blocks(), tile);
                sums_.Reduce<Arithmetic::kAdd>(values_, scores_, tile);
            }
            MergeRuns(tile);
            Write(ChosenOf(tile, plan_));
        }
    }

private:
    static constexpr uint32_t kEntryBytes = 8;

    __aicore__ __inline__ bool Padded() const { return plan_.tile.cols < plan_.tile.pitch; }
    __aicore__ __inline__ uint32_t Runs() const { return plan_.tile.pitch / kSortLength; }

    __aicore__ __inline__ void FillTables() {
        const TileShape chosen = ChosenShape(plan_);
        FillSteps(experts_, {plan_.tile.rows, plan_.tile.pitch, plan_.tile.pitch, 1}, 0, 1);
        if (Padded()) {
            const int32_t count = plan_.tile.rows * plan_.tile.pitch;
            AscendC::Cast(values_, experts_, AscendC::RoundMode::CAST_NONE, count);
            Where(isExpert_, values_, AscendC::CMPMODE::LT, static_cast<float>(static_cast<int32_t>(plan_.tile.cols)),
                  count);
        }
        // The length of a token's list after its last merge.
        uint32_t length = kSortLength;
        for (uint32_t lists = Runs(); lists > 1; lists /= Ways(lists)) length = kept_ * Ways(lists);
        FillSteps(offsets_, {chosen.rows, chosen.pitch, chosen.pitch, 1}, length * kEntryBytes, kEntryBytes);
        if (positionsOut_.Present()) FillSteps(positions_, chosen, 1, static_cast<int32_t>(plan_.tokens));
    }

    // The manual gives the sort no order for NaN, or for zeros of both signs. NaN and padding rank as -inf.
    __aicore__ __inline__ void SortRuns(const Tile& tile) {
        const int32_t count = tile.Count();
        const float lowest = -__builtin_inff();
        AscendC::Adds(scores_, values_, 0.0f, count);
        if (Padded()) KeepOr(scores_, isExpert_, lowest, count);
        Where(isNumber_, scores_, AscendC::CMPMODE::GE, lowest, count);
        KeepOr(scores_, isNumber_, lowest, count);
        AscendC::Sort32(entries_, scores_, experts_.ReinterpretCast<uint32_t>(), count / kSortLength);
    }

    static __aicore__ __inline__ uint32_t Ways(uint32_t lists) { return lists >= 4 ? 4 : 2; }

    // One instruction merges many groups only if each is four lists in a row. Two lists are given as their four halves.
    __aicore__ __inline__ void MergeRuns(const Tile& tile) {
        const Floats best = values_;
        uint32_t length = kSortLength;
        for (uint32_t lists = Runs(); lists > 1; lists /= Ways(lists)) {
            const AscendC::UnaryRepeatParams packing(1, 1, kept_ * kEntryBytes / kBlockBytes,
                                                     length * kEntryBytes / kBlockBytes);
            AscendC::Adds(best.ReinterpretCast<int32_t>(), entries_.ReinterpretCast<int32_t>(), 0, 2 * kept_,
                          tile.rows * lists, packing);
            length = kept_ * Ways(lists);
            const uint16_t part = length / 4;
            const uint16_t lengths[] = {part, part, part, part};
            const AscendC::MrgSortSrcList<float> parts(best, best[2 * part], best[4 * part], best[6 * part]);
            AscendC::MrgSort(entries_, parts,
                             AscendC::MrgSort4Info(lengths, false, 0b1111, tile.rows * lists / Ways(lists)));
        }
    }

    __aicore__ __inline__ void Write(const Tile& tile) {
        const AscendC::LocalTensor<uint32_t> offsets = offsets_.ReinterpretCast<uint32_t>();
        AscendC::Gather(chosen_, entries_, offsets, sizeof(float), tile.Count());
        idsOut_.Put(chosen_, tile);
        AscendC::Gather(chosen_, entries_, offsets, 0, tile.Count());
        ExpBelow(chosen_, maxima_.Blocks(), tile);
        if (plan_.renormalize) sums_.Reduce<Arithmetic::kAdd>(chosen_, scores_, tile);
        Divide(chosen_, sums_.Blocks(), tile);
        weightsOut_.Put(chosen_, tile);
        if (!positionsOut_.Present()) return;
        AscendC::Adds(chosen_.ReinterpretCast<int32_t>(), positions_, static_cast<int32_t>(tile.row), tile.Count());
        positionsOut_.Put(chosen_, tile);
    }

    const TopKTiling& plan_;
    // The floats of a tile, and how many entries of each list go on: k, in whole blocks.
    uint32_t size_, kept_;
    // (score, expert) pairs.
    Floats entries_;
    Integers experts_;
    // The merges pack their lists over both of these.
    Floats values_, scores_;
    Bits isExpert_, isNumber_;
    Floats chosen_;
    Integers offsets_, positions_;
    RowValues maxima_, sums_;
    TileReader logitsIn_;
    TileWriter weightsOut_, idsOut_, positionsOut_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_topk_softmax(GM_ADDR logits, GM_ADDR weights, GM_ADDR ids,
                                                             GM_ADDR positions, GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::TopKTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::TopKSoftmax kernel(pipe, plan, logits, weights, ids, positions);
    kernel.Process();
}
