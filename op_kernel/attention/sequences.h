// Where each sequence's queries and keys lie, and which of them see each other. Index tensors may hold anything.
#pragma once

#include "../common/cube/block.h"
#include "../common/vector/id_list.h"
#include "plan.h"

namespace mindspeed_ops {

__aicore__ __inline__ IdList ListOf(const IndexTensor& tensor) {
    return {At(tensor.address), tensor.bytes};
}

__aicore__ __inline__ int64_t Clamp(int64_t value, int64_t least, int64_t most) {
    return Least(Greatest(value, least), most);
}

__aicore__ __inline__ int64_t ElementBytes(const HeadTensor& tensor) {
    return tensor.type == kFloat32 ? 4 : 2;
}

__aicore__ __inline__ GM_ADDR AddressOf(const HeadTensor& tensor, int64_t outer, int64_t token, int64_t head) {
    return At(tensor.address) +
           (outer * tensor.outerStride + token * tensor.tokenStride + head * tensor.headStride) * ElementBytes(tensor);
}

struct Sequence {
    int64_t index;
    // The outer index of its keys, unless they are paged.
    int64_t keyRow;
    // Along the tensors' token axis.
    Range queries;
    Range keys;
    // Its first query among those of all sequences.
    int64_t firstToken;
    // The tokens past the last offsets count as one more sequence, in which no query sees a key.
    bool isPadding;
};

// The offsets need not be the sequence's own. It is never negative.
__aicore__ __inline__ int64_t LengthOf(const IndexTensor& offsets, const Sequence& sequence) {
    if (sequence.isPadding) return 0;
    const int64_t begin = Clamp(ListOf(offsets).At(sequence.index), 0, kUnbounded);
    return Clamp(ListOf(offsets).At(sequence.index + 1), begin, kUnbounded) - begin;
}

__aicore__ __inline__ bool Passes(const LengthFilter& filter, const Sequence& sequence) {
    if (filter.offsets.bytes == 0) return true;
    const int64_t length = LengthOf(filter.offsets, sequence);
    return length >= filter.least && length <= filter.most;
}

class AttentionSequences {
public:
    __aicore__ __inline__ explicit AttentionSequences(const AttentionShape& shape) : shape_(shape) {}

    __aicore__ __inline__ const Sequence& Current() const { return current_; }

    // False once there is none left.
    __aicore__ __inline__ bool Next() {
        while (Advance()) {
            if (Passes(shape_.filter, current_)) return true;
        }
        return false;
    }

    __aicore__ __inline__ static int64_t CachedBefore(const CacheLayout& cache, int64_t sequence) {
        return Clamp(ListOf(cache.lengths).At(sequence), 0, cache.capacity);
    }

private:
    __aicore__ __inline__ bool Advance() {
        const int64_t index = ++current_.index;
        const bool packed = shape_.queries.offsets.bytes != 0;
        if (index >= shape_.sequences + packed) return false;
        // Offsets of a fixed size end in many empty sequences.
        if (packed && current_.queries.end == shape_.queries.tokens && listedKeys_.end == shape_.keys.tokens)
            return false;
        current_.isPadding = index == shape_.sequences;
        current_.queries = After(shape_.queries, current_.queries);
        current_.firstToken = packed ? current_.queries.begin : index * shape_.queries.tokens;
        current_.keys = listedKeys_ = After(shape_.keys, listedKeys_);
        current_.keyRow = index;
        const CacheLayout& cache = shape_.cache;
        if (cache.pages.bytes != 0)
            current_.keys = {0, current_.isPadding ? 0 : Least(listedKeys_.Size(), cache.capacity)};
        if (cache.lengths.bytes != 0)
            current_.keys.end = Least(CachedBefore(cache, index) + cache.added, cache.capacity);
        if (cache.starts.bytes != 0) current_.keys.begin = Clamp(ListOf(cache.starts).At(index), 0, current_.keys.end);
        if (cache.rows.bytes != 0) current_.keyRow = ListOf(cache.rows).Below(cache.outers, index);
        if (current_.keyRow < 0) current_.keys = {};
        return true;
    }

    // The first offset is taken as 0, and each other is clamped between the one before it and the token count.
    __aicore__ __inline__ Range After(const TokenLayout& layout, const Range& before) const {
        if (layout.offsets.bytes == 0) return {0, layout.tokens};
        if (current_.isPadding) return {before.end, layout.tokens};
        return {before.end, Clamp(ListOf(layout.offsets).At(current_.index + 1), before.end, layout.tokens)};
    }

    const AttentionShape& shape_;
    Sequence current_{-1, 0, {}, {}, 0, false};
    Range listedKeys_{};
};

// Row r sees key j if first <= r - slope * j < last. Both count from the start of their sequence.
struct Visibility {
    int64_t slope;
    int64_t first;
    int64_t last;

    __aicore__ __inline__ static Visibility Of(const AttentionShape& shape, const Sequence& sequence) {
        const int64_t group = shape.group, lag = sequence.keys.Size() - sequence.queries.Size();
        if (sequence.isPadding) return {group, kUnbounded * group, 0};
        return {group, -(lag + shape.right) * group, (shape.left + 1 - lag) * group};
    }

    __aicore__ __inline__ Range KeysOf(const Range& rows, int64_t keys) const {
        return Range{KeysUpTo(rows.begin - last), KeysUpTo(rows.end - 1 - first)}.Within({0, keys});
    }

    __aicore__ __inline__ Range RowsOf(const Range& keys, int64_t rows) const {
        return Range{keys.begin * slope + first, (keys.end - 1) * slope + last}.Within({0, rows});
    }

    __aicore__ __inline__ bool SeesAll(const Range& rows, const Range& keys) const {
        return rows.begin - slope * (keys.end - 1) >= first && rows.end - slope * keys.begin <= last;
    }

private:
    __aicore__ __inline__ int64_t KeysUpTo(int64_t bound) const { return bound < 0 ? 0 : bound / slope + 1; }
};

}  // namespace mindspeed_ops
