// Rows of a tensor with heads, as a few evenly spaced runs that one copy each can move.
#pragma once

#include "schedule.h"

namespace mindspeed_ops {

// Row r is head firstHead + r % group of token firstToken + r / group.
struct HeadRows {
    int64_t outer;
    int64_t firstToken;
    int64_t firstHead;
    int64_t group;
    Range rows;
};

__aicore__ __inline__ HeadRows QueryRows(const AttentionShape& shape, const Task& task, const Range& rows) {
    return {task.sequence.index, task.sequence.queries.begin, task.keyHead * shape.group, shape.group, rows};
}

// For keys that are not paged.
__aicore__ __inline__ HeadRows KeyRows(const Task& task, const Range& keys) {
    return {task.sequence.keyRow, task.sequence.keys.begin, task.keyHead, 1, keys};
}

// `count` rows that lie `pitch` elements apart in global memory, and on chip at first, first + step and so on.
struct Run {
    GM_ADDR data;
    int64_t pitch;
    uint32_t first;
    uint32_t step;
    uint32_t count;
};

// A run for each head, or for each token if those are fewer.
class Runs {
public:
    __aicore__ __inline__ Runs(const HeadTensor& tensor, const HeadRows& rows)
        : tensor_(tensor), rows_(rows), token_(rows.rows.begin / rows.group) {
        tokens_ = (rows.rows.end - 1) / rows.group + 1 - token_;
    }

    __aicore__ __inline__ uint32_t Count() const { return Least(tokens_, rows_.group); }

    __aicore__ __inline__ Run operator[](uint32_t index) const {
        const int64_t group = rows_.group;
        const bool byHead = group < tokens_;
        const Range& all = rows_.rows;
        const int64_t row = byHead ? all.begin + index : Greatest(all.begin, (token_ + index) * group);
        const int64_t count = byHead ? CeilDiv(all.end - row, group) : Least(all.end - row, group - row % group);
        return {AddressOf(tensor_, rows_.outer, rows_.firstToken + row / group, rows_.firstHead + row % group),
                byHead ? tensor_.tokenStride : tensor_.headStride, static_cast<uint32_t>(row - all.begin),
                static_cast<uint32_t>(byHead ? group : 1), static_cast<uint32_t>(count)};
    }

private:
    const HeadTensor& tensor_;
    const HeadRows& rows_;
    int64_t token_;
    int64_t tokens_;
};

// The page that holds a key. One that does not exist gives -1.
__aicore__ __inline__ int64_t PageOf(const CacheLayout& cache, int64_t sequence, int64_t key) {
    return ListOf(cache.pages).Below(cache.outers, sequence * cache.pagesPerSequence + key / cache.pageTokens);
}

}  // namespace mindspeed_ops
