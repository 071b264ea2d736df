// Loads from vLLM's first layout of a paged cache: a head's keys as [D / 8, page, 8], and its values as [D, page].
//
// A copy to L1 fills each row's block of 16 channels up with zeros. So a key's groups of 8 each get a strip of their
// own, q gets the same, and their product is that of the true channels. Values arrive transposed.
#pragma once

#include "cube.h"

namespace mindspeed_ops {

struct VllmLoader {
    static constexpr uint32_t kGroup = 8;
    const AttentionPlan& plan;
    const AllVisible<false>& source;
    const L1& l1;

    __aicore__ inline uint32_t Channels(uint32_t operand) const {
        return operand == 0 ? plan.shape.keyDim / kGroup * kFractalSide : plan.shape.valueDim;
    }

    __aicore__ inline void LoadResident(const L1Matrix& dst, uint32_t, const Task& task) const {
        const HeadRows place = QueryRows(plan.shape, task, task.resident);
        const Runs runs(plan.q, place);
        for (uint32_t i = 0; i < runs.Count(); ++i) LoadGroups(dst, runs[i], kGroup);
    }

    // The places start on a multiple of 16, and so do the pages.
    __aicore__ inline L1Matrix LoadInnerTile(L1Buffer buffer, uint32_t operand, const Task& task, Range places) const {
        const CacheLayout& cache = plan.shape.cache;
        const uint32_t keys = places.Size(), channels = Channels(operand);
        const L1Matrix dst = operand == 0 ? buffer.As(keys, channels) : buffer.As(channels, keys);
        for (uint32_t done = 0, count; done < keys; done += count) {
            const int64_t key = places.begin + done, token = key % cache.pageTokens;
            const int64_t page = Greatest<int64_t>(PageOf(cache, task.sequence.index, key), 0);
            GM_ADDR data = AddressOf(operand == 0 ? plan.k : plan.v, page, token, task.keyHead);
            count = Least<int64_t>(keys - done, cache.pageTokens - token);
            if (operand == 0) {
                LoadGroups(dst, {data, kGroup, done, 1, count}, cache.pageTokens * kGroup);
            } else {
                LoadRun(l1, dst.Part(0, done, channels, count), {data, cache.pageTokens, 0, 1, channels});
            }
        }
        return operand == 0 ? dst : dst.Transposed();
    }

private:
    __aicore__ inline void LoadGroups(const L1Matrix& dst, Run run, int64_t groupStride) const {
        for (uint32_t col = 0; col < dst.cols; col += kFractalSide, run.data += groupStride * sizeof(Bits16))
            LoadRun(l1, dst.Part(0, col, dst.rows, kGroup), run);
    }
};

}  // namespace mindspeed_ops
