// The convolution's sequences, which either cu_seqlens or seq_idx marks out.
#pragma once

#include "../../common/vector/sequences.h"
#include "tiling.h"

namespace mindspeed_ops {

// Visits the sequences that meet a slice of the tokens.
//
// With seq_idx, a sequence is a run of one label within a row of the batch. No token reaches further than kMaxTaps, so
// the runs are cut off that far outside the slice, and a core reads only the labels near its own tokens.
class ConvSequenceWalk {
public:
    __aicore__ __inline__ ConvSequenceWalk(GM_ADDR cuSeqlens, GM_ADDR seqIdx, const ConvTiling& tiling,
                                           const Range& slice)
        : labels_{seqIdx, tiling.labelBytes}, rowLength_(tiling.sequences.length), slice_(slice) {
        if (!labels_.Present()) {
            packed_ = SequenceWalk(cuSeqlens, tiling.sequences, slice);
            return;
        }
        const Range near = Range{slice.begin - kMaxTaps, slice.end + kMaxTaps}.Within({0, tiling.sequences.tokens});
        run_.end = near.begin;
        last_ = near.end;
        do {
            NextRun();
        } while (!Done() && run_.end <= slice.begin);
    }

    __aicore__ __inline__ bool Done() const { return labels_.Present() ? run_.begin >= slice_.end : packed_.Done(); }
    __aicore__ __inline__ Range Tokens() const { return labels_.Present() ? run_ : packed_.Tokens(); }
    // Of the sequence's state. A call with seq_idx has no states.
    __aicore__ __inline__ int64_t Index() const { return packed_.Index(); }
    __aicore__ __inline__ bool IsPadding() const { return label_ < 0; }
    __aicore__ __inline__ void Advance() { labels_.Present() ? NextRun() : packed_.Advance(); }

private:
    __aicore__ __inline__ void NextRun() {
        run_.begin = run_.end;
        if (Done()) return;
        const int64_t stop = Least(last_, (run_.begin / rowLength_ + 1) * rowLength_);
        label_ = labels_.At(run_.end++);
        while (run_.end < stop && labels_.At(run_.end) == label_) ++run_.end;
    }

    const IdList labels_;
    const int64_t rowLength_;
    const Range slice_;
    SequenceWalk packed_;
    Range run_{};
    int64_t last_ = 0;
    int64_t label_ = 0;
};

}  // namespace mindspeed_ops
