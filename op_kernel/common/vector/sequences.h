// The sequences of a batch, as ranges of the flattened tokens.
#pragma once

#include "id_list.h"
#include "tile.h"

namespace mindspeed_ops {

// Visits, in order, the sequences that have a token in a slice of the tokens, and the empty ones that lie in it.
// Offsets that are padded end with thousands of empty ones, so without `withEmpty` the walk stops at the last token.
//
// cu_seqlens may hold anything. Its first entry is taken as 0, its last as the token count, and each other is clamped
// between its predecessor and that count, so the sequences always cover the tokens exactly once.
class SequenceWalk {
public:
    __aicore__ __inline__ SequenceWalk() {}

    __aicore__ __inline__ SequenceWalk(GM_ADDR offsets, const SequenceLayout& layout, const Range& slice,
                                       bool withEmpty = true)
        : offsets_(offsets), layout_(layout), slice_(slice), toLastSequence_(withEmpty && slice.end >= layout.tokens) {
        if (layout.offsetBytes == 0 && layout.length > 0) {
            index_ = slice.begin / layout.length;
            tokens_.end = index_ * layout.length;
        }
        Seek();
    }

    __aicore__ __inline__ bool Done() const {
        return index_ >= layout_.count || (tokens_.begin >= slice_.end && !toLastSequence_);
    }

    __aicore__ __inline__ int64_t Index() const { return index_; }
    __aicore__ __inline__ Range Tokens() const { return tokens_; }

    __aicore__ __inline__ void Advance() {
        ++index_;
        Seek();
    }

private:
    __aicore__ __inline__ void Seek() {
        for (; index_ < layout_.count; ++index_) {
            tokens_ = {tokens_.end, Least(Greatest(End(), tokens_.end), layout_.tokens)};
            if (tokens_.end > slice_.begin || tokens_.begin >= slice_.begin) return;
        }
    }

    __aicore__ __inline__ int64_t End() const {
        if (index_ + 1 == layout_.count) return layout_.tokens;
        if (layout_.offsetBytes == 0) return tokens_.end + layout_.length;
        return IdList{offsets_, layout_.offsetBytes}.At(index_ + 1);
    }

    GM_ADDR offsets_;
    SequenceLayout layout_;
    Range slice_;
    bool toLastSequence_ = false;
    int64_t index_ = 0;
    Range tokens_{};
};

}  // namespace mindspeed_ops
