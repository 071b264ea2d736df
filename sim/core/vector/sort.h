// Sorting and merging. An entry's place is the count of those that beat it, which takes no branch and suits SIMD.
#pragma once

#include <c10/util/bit_cast.h>

#include <vector>

#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

// Past this many entries, merging is faster than counting.
constexpr int64_t kMaxSortEntries = 128;

// An integer that orders as the score does, with room to subtract one. Both zeros are equal.
C10_ALWAYS_INLINE int32_t SortKey(float score) {
    const auto bits = c10::bit_cast<int32_t>(score);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

// Fills places[first] and the kGroup - 1 after it.
constexpr int64_t kGroup = 2 * kWidth;
C10_ALWAYS_INLINE void Rank(int32_t* places, const int32_t* keys, int64_t count, int64_t first) {
    using Integers = at::vec::Vectorized<int32_t>;
    const Integers one(1), lanes = Integers::arange(0, 1);
    Integers own[2], beaten[2];
    for (int half = 0; half < 2; ++half)
        own[half] = Integers::loadu(keys + first + half * kWidth) - one, beaten[half] = Integers(0);
    // A comparison that holds gives -1. An earlier entry wins a tie, so a key counts as one less until its turn has
    // come.
    const auto meet = [&](int64_t other) {
        for (int half = 0; half < 2; ++half) beaten[half] = beaten[half] - (Integers(keys[other]) > own[half]);
    };
    for (int64_t other = 0; other < first; ++other) meet(other);
    for (int half = 0; half < 2; ++half) {
        const int64_t start = first + half * kWidth;
        Integers turn = lanes;
        for (int64_t lane = 0; lane < kWidth; ++lane, turn = turn - one) {
            own[half] = own[half] - (turn == Integers(0));
            meet(start + lane);
        }
    }
    for (int64_t other = first + kGroup; other < count; ++other) meet(other);
    for (int half = 0; half < 2; ++half) beaten[half].store(places + first + half * kWidth);
}

// The entries' scores, and their indices, lie `step` apart.
template <int64_t step>
C10_ALWAYS_INLINE void SortEntries(SortEntry* dst, const float* scores, const uint32_t* indices, int64_t count) {
    int32_t keys[kMaxSortEntries], places[kMaxSortEntries];
    for (int64_t i = 0; i < count; ++i) keys[i] = SortKey(scores[i * step]);
    // Padding beats no entry.
    for (int64_t i = count; i % kGroup != 0; ++i) keys[i] = -INT32_MAX;
    for (int64_t first = 0; first < count; first += kGroup) Rank(places, keys, count, first);
    for (int64_t i = 0; i < count; ++i) dst[places[i]] = {scores[i * step], indices[i * step]};
}

C10_NOINLINE void Sort32(const VectorInstruction& in, Prefetcher& prefetcher) {
    ForEachRepeat(in.repeats, prefetcher, [&](int64_t repeat) {
        SortEntries<1>(&Lane<SortEntry>(in.dst, repeat, 0), &Lane(in.src0, repeat, 0),
                       &Lane<uint32_t>(in.src1, repeat, 0), 32);
    });
}

// Picks without a branch, since no CPU could predict it. The first list wins a tie.
C10_NOINLINE void Merge(SortEntry* dst, const SortEntry* a, int64_t aCount, const SortEntry* b, int64_t bCount) {
    int64_t i = 0, j = 0;
    while (i < aCount && j < bCount) {
        const int64_t later = b[j].score > a[i].score;
        const SortEntry* const heads[] = {a + i, b + j};
        *dst++ = *heads[later];
        i += 1 - later, j += later;
    }
    std::copy(b + j, b + bCount, std::copy(a + i, a + aCount, dst));
}

C10_NOINLINE void MrgSort(const VectorInstruction& in, Prefetcher& prefetcher) {
    const SortedList* lists = in.lists;
    const bool counts = in.lanes <= kMaxSortEntries && AreAlikeAndAdjacent(lists);
    std::vector<SortEntry> pairs(counts ? 0 : in.lanes);
    ForEachRepeat(in.repeats, prefetcher, [&](int64_t repeat) {
        const auto list = [&](int i) { return reinterpret_cast<SortEntry*>(lists[i].address.at) + repeat * in.lanes; };
        SortEntry* dst = Data<SortEntry>(in.dst) + repeat * in.lanes;
        if (counts) return SortEntries<2>(dst, &list(0)->score, &list(0)->index, in.lanes);
        const int64_t front = lists[0].length + lists[1].length;
        Merge(pairs.data(), list(0), lists[0].length, list(1), lists[1].length);
        Merge(pairs.data() + front, list(2), lists[2].length, list(3), lists[3].length);
        Merge(dst, pairs.data(), front, pairs.data() + front, in.lanes - front);
    });
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
