// The chunks of a batch: each sequence is cut from its start, so its last chunk may be short.
#pragma once

#include "../../common/vector/sequences.h"

namespace mindspeed_ops {

// Visits, in order, the chunks that start in a slice of the tokens. They follow each other without a gap.
class SliceChunks {
public:
    __aicore__ __inline__ SliceChunks(GM_ADDR offsets, const SequenceLayout& layout, int64_t size, const Range& slice)
        : sequence_(offsets, layout, slice), size_(size), end_(slice.end) {
        const Range first = sequence_.Tokens();
        begin_ = Least(first.begin + (slice.begin - first.begin + size - 1) / size * size, first.end);
        Seek();
    }

    __aicore__ __inline__ bool Done() const { return begin_ >= end_; }
    __aicore__ __inline__ Range Current() const { return {begin_, Least(begin_ + size_, sequence_.Tokens().end)}; }

    __aicore__ __inline__ void Advance() {
        begin_ = Current().end;
        Seek();
    }

private:
    __aicore__ __inline__ void Seek() {
        while (!Done() && begin_ >= sequence_.Tokens().end) sequence_.Advance();
    }

    SequenceWalk sequence_;
    int64_t size_;
    int64_t end_;
    int64_t begin_ = 0;
};

}  // namespace mindspeed_ops
