// The products that a GEMM's groups stand for.
#pragma once

#include "../common/cube/block.h"
#include "../common/vector/id_list.h"
#include "plan.h"

namespace mindspeed_ops {

// A product, or a tile of one: a[aGroup][rows, depth] b[bGroup][depth, cols]. With no depth it is zero.
struct GemmTile {
    Range rows;
    Range cols;
    Range depth;
    int64_t aGroup;
    int64_t bGroup;
    // Row 0 and column 0 of c and d lie this many elements in.
    int64_t resultOffset;

    __aicore__ __inline__ uint32_t M() const { return static_cast<uint32_t>(rows.Size()); }
    __aicore__ __inline__ uint32_t N() const { return static_cast<uint32_t>(cols.Size()); }
};

__aicore__ __inline__ int64_t GroupEntry(const GemmPlan& plan, int64_t index) {
    return IdList{At(plan.groups), plan.indexBytes}.At(index);
}

// This serves every grouping but kRowIndices. `groups` may hold anything, and a product may be empty.
class GemmProducts {
public:
    __aicore__ __inline__ bool Next(const GemmPlan& plan, GemmTile& product) {
        const Grouping grouping = plan.grouping;
        // These two end with the rows that are left over, and with the last head's right part.
        const bool oneMore = (grouping == Grouping::kRowCounts && !plan.skipsRest) || grouping == Grouping::kSplitHeads;
        if (group_ == plan.groupCount + oneMore) return false;
        const int64_t group = group_++;
        product = {{0, plan.m}, {0, plan.n}, {0, plan.k}, 0, 0, 0};
        if (grouping == Grouping::kSplitHeads) {
            // A head's left part follows the right part of the one before it, with no gap.
            const int64_t start = group * (plan.heads.left + plan.heads.right);
            product.cols = product.cols.Within({start - plan.heads.right, start + plan.heads.left});
            product.resultOffset = group * plan.heads.gap;
            return true;
        }
        const int64_t capacity = (grouping == Grouping::kDepthCounts ? plan.k : plan.m) - done_;
        const bool counted = grouping != Grouping::kBatch && group < plan.groupCount;
        const int64_t zero = plan.runningTotals ? done_ : 0;
        const int64_t size = counted ? Least(Greatest(GroupEntry(plan, group), zero) - zero, capacity) : capacity;
        if (grouping == Grouping::kRowCounts) {
            product.rows = {done_, done_ + size};
            product.bGroup = group;
            if (!counted) product.depth.end = 0;
            done_ += size;
            return true;
        }
        product.resultOffset = group * plan.d.groupStride;
        if (grouping == Grouping::kDepthCounts) {
            product.depth = {done_, done_ + size};
            done_ += size;
        } else {
            product.rows.end = size;
            product.aGroup = product.bGroup = group;
        }
        return true;
    }

    // This is the group of the last product.
    __aicore__ __inline__ int64_t Group() const { return group_ - 1; }

private:
    int64_t group_ = 0;
    // The rows, or the steps of k, of the groups so far.
    int64_t done_ = 0;
};

}  // namespace mindspeed_ops
