// What kernels that sort share: the sort unit's entries and merges, and tables of offsets for Gather.
#pragma once

#include "../layout.h"
#include "tile.h"

namespace mindspeed_ops {

using Integers = AscendC::LocalTensor<int32_t>;

// A sorted list holds (score, label) pairs, the highest score first, and equal scores in the order they came in.
constexpr uint32_t kEntryBytes = 8;
// These are the places of the fields in an entry.
constexpr uint32_t kScoreField = 0;
constexpr uint32_t kLabelField = 4;

// dst[i] is the float `offsets[i] + shift` bytes into src.
__aicore__ __inline__ void Pick(const Floats& dst, const Floats& src, const Integers& offsets, uint32_t shift,
                                int32_t count) {
    AscendC::Gather(dst, src, offsets.ReinterpretCast<uint32_t>(), shift, count);
}

// The floats must hold whole numbers. It may work in place.
__aicore__ __inline__ Integers ToIntegers(const Floats& dst, const Floats& src, int32_t count) {
    AscendC::Cast(dst.ReinterpretCast<int32_t>(), src, AscendC::RoundMode::CAST_RINT, count);
    return dst.ReinterpretCast<int32_t>();
}

__aicore__ __inline__ void FromIntegers(const Floats& dst, const Floats& src, int32_t count) {
    AscendC::Cast(dst, src.ReinterpretCast<int32_t>(), AscendC::RoundMode::CAST_NONE, count);
}

// Given the first `period` entries, continues them up to `count`, each `step` more than the one a period before it.
// The filled part doubles at each turn.
__aicore__ __inline__ void Continue(const Integers& table, int32_t period, int32_t step, int32_t count) {
    for (int32_t done = period; done < count; done *= 2)
        AscendC::Adds(table[done], table, done / period * step, Least(done, count - done));
}

// table[i] = i * step.
__aicore__ __inline__ void FillSteps(const Integers& table, int32_t step, int32_t count) {
    const int32_t block = kBlockFloats;
    for (int32_t i = 0; i < Least(block, count); ++i) table.SetValue(i, i * step);
    if (count > block) Continue(table, block, block * step, count);
}

// Sorts each run of kSortLength scores, which hold no NaN. entries lie on 256 bytes, and the other two on 128.
__aicore__ __inline__ void SortRuns(const Floats& entries, const Floats& scores, const Floats& labels, int32_t count) {
    AscendC::Sort32(entries, scores, labels.ReinterpretCast<uint32_t>(), count / kSortLength);
}

// The next merge joins this many lists, out of a power of two.
__aicore__ __inline__ uint32_t MergeWays(uint32_t lists) {
    return lists >= 4 ? 4 : 2;
}

// Makes `lists` sorted lists of `length` entries, each from its two or four sorted parts. One instruction merges many
// groups only if each is four lists in a row, so two parts are given as their four halves.
__aicore__ __inline__ void Merge(const Floats& dst, const Floats& src, uint32_t length, uint32_t lists) {
    const uint16_t part = length / 4;
    const uint16_t lengths[] = {part, part, part, part};
    const AscendC::MrgSortSrcList<float> parts(src, src[2 * part], src[4 * part], src[6 * part]);
    AscendC::MrgSort(dst, parts, AscendC::MrgSort4Info(lengths, false, 0b1111, lists));
}

}  // namespace mindspeed_ops
