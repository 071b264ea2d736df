// The k highest scores of each row of a tile, by the sort unit.
#pragma once

#include "../../common/vector/select.h"
#include "../../common/vector/sort.h"

namespace mindspeed_ops {

// Buffers of this size keep the ones after them on the 256 bytes that a sort needs.
__aicore__ __inline__ Floats AllocateRepeats(AscendC::TPipe& pipe, uint32_t count) {
    return AllocateFloats(pipe, RoundUp(count, kRepeatFloats));
}

// table[row, col] = row * rowStep + col * colStep. A lane past the columns repeats the row's first.
__aicore__ __inline__ void FillGrid(const Integers& table, const TileShape& shape, int32_t rowStep, int32_t colStep) {
    AscendC::Duplicate(table, 0, shape.pitch);
    FillSteps(table, colStep, shape.cols);
    Continue(table, shape.pitch, rowStep, shape.rows * shape.pitch);
}

__aicore__ __inline__ Integers MakeGrid(AscendC::TPipe& pipe, const TileShape& shape, int32_t rowStep,
                                        int32_t colStep) {
    const Integers table = AllocateRepeats(pipe, shape.rows * shape.pitch).ReinterpretCast<int32_t>();
    FillGrid(table, shape, rowStep, colStep);
    return table;
}

// Ranks the lanes past a row's columns last.
class Padding {
public:
    // scratch takes a tile.
    __aicore__ __inline__ void Init(AscendC::TPipe& pipe, const TileShape& shape, const Floats& scratch) {
        pitch_ = shape.pitch;
        needed_ = shape.cols < shape.pitch;
        if (!needed_) return;
        const int32_t count = shape.rows * shape.pitch;
        isColumn_ = AllocateRepeats(pipe, RoundUp(count, kRepeatFloats) / 32).ReinterpretCast<uint8_t>();
        AscendC::Duplicate(scratch, 0.0f, pitch_);
        AscendC::Duplicate(scratch, 1.0f, shape.cols);
        Continue(scratch.ReinterpretCast<int32_t>(), pitch_, 0, count);
        Where(isColumn_, scratch, AscendC::CMPMODE::GT, 0.0f, count);
    }

    __aicore__ __inline__ void Apply(const Floats& scores, uint32_t rows) const {
        if (needed_) KeepOr(scores, isColumn_, -__builtin_inff(), rows * pitch_);
    }

private:
    Bits isColumn_;
    uint32_t pitch_ = 0;
    bool needed_ = false;
};

// The manual gives the sort no order for NaN, so it ranks as -inf.
__aicore__ __inline__ void RankNanLast(const Floats& scores, const Bits& isNumber, int32_t count) {
    Where(isNumber, scores, AscendC::CMPMODE::GE, -__builtin_inff(), count);
    KeepOr(scores, isNumber, -__builtin_inff(), count);
}

// Sorting is the slow unit, so each run of a row is sorted once, and only the best of each list go on to be merged.
struct Ranking {
    uint32_t pitch;
    uint32_t k;

    // How many entries of each list go on: k, in whole blocks.
    __aicore__ __inline__ uint32_t Kept() const { return RoundUp(k, kBlockBytes / kEntryBytes); }

    // From one row's result to the next.
    __aicore__ __inline__ int32_t ListBytes() const {
        uint32_t length = kSortLength;
        for (uint32_t lists = pitch / kSortLength; lists > 1; lists /= MergeWays(lists))
            length = Kept() * MergeWays(lists);
        return length * kEntryBytes;
    }

    // Leaves a sorted list for each row in `entries`. `packed` is scratch, and may be the scores.
    __aicore__ __inline__ void Run(const Floats& entries, const Floats& scores, const Floats& labels,
                                   const Floats& packed, uint32_t rows) const {
        SortRuns(entries, scores, labels, rows * pitch);
        uint32_t length = kSortLength;
        for (uint32_t lists = pitch / kSortLength; lists > 1; lists /= MergeWays(lists)) {
            const AscendC::UnaryRepeatParams packing(1, 1, Kept() * kEntryBytes / kBlockBytes,
                                                     length * kEntryBytes / kBlockBytes);
            AscendC::Adds(packed.ReinterpretCast<int32_t>(), entries.ReinterpretCast<int32_t>(), 0, 2 * Kept(),
                          rows * lists, packing);
            length = Kept() * MergeWays(lists);
            Merge(entries, packed, length, rows * lists / MergeWays(lists));
        }
    }
};

}  // namespace mindspeed_ops
