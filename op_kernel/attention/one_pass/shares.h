// How the backward in one pass divides its work, from the real offsets and the launch's own count of blocks.
//
// A strip is one key head of one sequence. The strips' query tokens are laid end to end, and each block takes a stretch
// of equal cost. Its share of a strip gives dq for those tokens, and a term of the strip's dk and dv.
#pragma once

#include "../schedule.h"

namespace mindspeed_ops {

__aicore__ __inline__ Range PanelOf(const OnePassPlan& pass, const Sequence& sequence) {
    return {pass.firstKey, Clamp(sequence.keys.Size(), pass.firstKey, pass.firstKey + pass.panelKeys)};
}

__aicore__ __inline__ Range KeysSeen(const AttentionShape& shape, const OnePassPlan& pass, const Sequence& sequence,
                                     const Range& rows) {
    return Visibility::Of(shape, sequence).KeysOf(rows, sequence.keys.Size()).Within(PanelOf(pass, sequence));
}

// What a strip's tokens cost, counted in scores.
class TokenCosts {
    // These stand for a row's own reads and writes, and for the latency of a strip's first step.
    static constexpr int64_t kRowCost = 256;
    static constexpr int64_t kStripCost = 2 * kTileScores;

public:
    __aicore__ __inline__ TokenCosts() {}

    // The first panel writes every row's dq, and a later one leaves out the tokens that do not see it.
    __aicore__ __inline__ TokenCosts(const AttentionShape& shape, const OnePassPlan& pass, const Sequence& sequence)
        : group_(shape.group), keys_(PanelOf(pass, sequence).Size()), tokens_{0, sequence.queries.Size()} {
        const Visibility visibility = Visibility::Of(shape, sequence);
        end_ = Clamp(1 - visibility.first / group_ - pass.firstKey, -tokens_.end, keys_);
        begin_ = Clamp(1 - visibility.last / group_ - pass.firstKey, -tokens_.end, end_);
        if (pass.firstKey > 0) tokens_ = tokens_.Within({1 - end_, keys_ - begin_});
        if (tokens_.Empty() || (pass.firstKey > 0 && keys_ == 0)) tokens_ = {};
        all_ = Before(tokens_.end);
    }

    __aicore__ __inline__ int64_t All() const { return all_; }

    // This is the first token that has at least this cost before it.
    __aicore__ __inline__ int64_t TokenAt(int64_t cost) const {
        if (cost <= 0 || cost >= all_) return cost <= 0 ? tokens_.begin : tokens_.end;
        Range rest = tokens_;
        while (!rest.Empty()) {
            const int64_t middle = (rest.begin + rest.end) / 2;
            Before(middle) < cost ? rest.begin = middle + 1 : rest.end = middle;
        }
        return rest.begin;
    }

private:
    __aicore__ __inline__ int64_t Before(int64_t token) const {
        const int64_t first = tokens_.begin, scores = ScoresBelow(token) - ScoresBelow(first);
        return token == first ? 0 : kStripCost + group_ * (kRowCost * (token - first) + scores);
    }

    __aicore__ __inline__ int64_t ScoresBelow(int64_t token) const {
        return SumBelow(end_ + token) - SumBelow(begin_ + token);
    }

    // This sums Clamp(i, 0, keys_) over all i below the bound.
    __aicore__ __inline__ int64_t SumBelow(int64_t bound) const {
        const int64_t rising = Clamp(bound, 0, keys_);
        return rising * (rising - 1) / 2 + Greatest<int64_t>(bound - keys_, 0) * keys_;
    }

    int64_t group_ = 0;
    int64_t keys_ = 0;
    Range tokens_{};
    // Token i sees those of the panel's keys from begin_ + i up to end_ + i that exist.
    int64_t begin_ = 0;
    int64_t end_ = 0;
    int64_t all_ = 0;
};

// Walks the strips in their order.
class Strips {
public:
    __aicore__ __inline__ Strips(const AttentionShape& shape, const OnePassPlan& pass)
        : shape_(shape), pass_(pass), sequences_(shape), head_(pass.heads - 1) {
        for (AttentionSequences all(shape); all.Next();) {
            allCosts_ += pass.heads * TokenCosts(shape, pass, all.Current()).All();
            allKeys_ += pass.heads * PanelOf(pass, all.Current()).Size();
        }
    }

    __aicore__ __inline__ bool Next() {
        start_ += costs_.All();
        if (++head_ < pass_.heads) return true;
        head_ = 0;
        if (!sequences_.Next()) return false;
        costs_ = TokenCosts(shape_, pass_, sequences_.Current());
        return true;
    }

    __aicore__ __inline__ Task Current() const {
        return {sequences_.Current(), pass_.firstHead + head_, {}, 0, 0, true};
    }
    __aicore__ __inline__ int64_t AllKeys() const { return allKeys_; }

    // These are the costs that come before the current strip's start and end, and before a block's.
    __aicore__ __inline__ Range Costs() const { return {start_, start_ + costs_.All()}; }
    __aicore__ __inline__ Range StretchOf(int64_t block) const { return EvenSlice(allCosts_, block, pass_.blocks); }

    // No earlier block has a share of the current strip.
    __aicore__ __inline__ int64_t FirstBlock() const { return start_ * pass_.blocks / Greatest<int64_t>(allCosts_, 1); }

    // Of the shares that have rows, only the first starts here.
    __aicore__ __inline__ int64_t FirstRow() const { return costs_.TokenAt(0) * shape_.group; }

    // A block that has a strip to itself also finishes its dk and dv, while their sums are still in the L2 cache.
    __aicore__ __inline__ bool IsWholeIn(const Range& stretch) const {
        return costs_.All() > 0 && stretch.begin <= start_ && Costs().end <= stretch.end;
    }

    __aicore__ __inline__ Range RowsIn(const Range& stretch) const {
        return {costs_.TokenAt(stretch.begin - start_) * shape_.group,
                costs_.TokenAt(stretch.end - start_) * shape_.group};
    }

private:
    const AttentionShape& shape_;
    const OnePassPlan& pass_;
    AttentionSequences sequences_;
    TokenCosts costs_;
    int64_t head_;
    int64_t start_ = 0;
    int64_t allCosts_ = 0;
    int64_t allKeys_ = 0;
};

// Operand 0 is q with k, and operand 1 is dO with v.
__aicore__ __inline__ uint32_t ChannelsOf(const AttentionShape& shape, uint32_t operand) {
    return operand == 0 ? shape.keyDim : shape.valueDim;
}

// A share adds its term of dk or dv to these floats, which count the keys from the start of the sequence.
__aicore__ __inline__ Matrix KeySumsOf(const AttentionShape& shape, const OnePassPlan& pass, const Task& strip,
                                       int64_t block, bool startsStrip, uint32_t operand) {
    const int64_t width = RoundUp(ChannelsOf(shape, operand), kPitchMultiple);
    if (!startsStrip)
        return Matrix{At(pass.spareSums[operand]), width, kFloat32}.From((block - 1) * pass.panelKeys - pass.firstKey,
                                                                         0);
    const int64_t firstKey =
        shape.keys.offsets.bytes != 0 ? strip.sequence.keys.begin : strip.sequence.index * shape.keys.tokens;
    return Matrix{At(pass.keySums[operand]), width, kFloat32}.From(
        (strip.keyHead - pass.firstHead) * pass.allKeys + firstKey, 0);
}

}  // namespace mindspeed_ops
