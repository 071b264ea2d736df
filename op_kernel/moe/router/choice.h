// Each token's k best experts, the lower first in a tie: among all, or among those of its best groups.
//
// An expert's label in a sort is its place: its offset in bytes in the tile. The kept groups are sorted back into
// their own order, so that the last sort meets the lower of two equal experts first.
#pragma once

#include "../../common/vector/select.h"
#include "../../common/vector/sort.h"
#include "base.h"

namespace mindspeed_ops {

// The k highest scores of each row of a tile, by the sort unit.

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

    // So many entries of each list go on: k, rounded up to whole blocks.
    __aicore__ __inline__ uint32_t Kept() const { return RoundUp(k, kBlockBytes / kEntryBytes); }

    // One row's result lies this far from the next.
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

class ExpertChoice {
public:
    // It must allocate first, and leaves the next buffer on 256 bytes.
    __aicore__ __inline__ ExpertChoice(AscendC::TPipe& pipe, const TopKTiling& plan)
        : plan_(plan.choice),
          tile_(plan.tile),
          chosen_(ChosenShape(plan)),
          ranks_(AllocateRepeats(pipe, tile_.rows * tile_.pitch)),
          entries_(AllocateRepeats(pipe, 2 * tile_.rows * plan_.sortFloats)),
          lists_(AllocateRepeats(pipe, tile_.rows * plan_.listFloats)),
          places_(AllocateRepeats(pipe, tile_.rows * plan_.candidatePitch)),
          chosenPlaces_(AllocateRepeats(pipe, chosen_.rows * chosen_.pitch)),
          isNumber_(AllocateRepeats(pipe, kMaxBitsFloats).ReinterpretCast<uint8_t>()),
          rowStarts_(MakeGrid(pipe, chosen_, tile_.pitch, 0).ReinterpretCast<float>()),
          bestExperts_(MakeGrid(pipe, chosen_, OfCandidates().ListBytes(), kEntryBytes)) {
        FromIntegers(rowStarts_, rowStarts_, chosen_.rows * chosen_.pitch);
        candidatePadding_.Init(pipe, {tile_.rows, plan_.candidates, plan_.candidatePitch, 1}, entries_);
        Grouped() ? PrepareGroups(pipe)
                  : FillSteps(places_.ReinterpretCast<int32_t>(), sizeof(float), tile_.rows * tile_.pitch);
    }

    __aicore__ __inline__ bool Grouped() const { return plan_.groups > 1; }

    // The caller puts here what the experts rank by. With groups, it then puts what those rank by in Lists().
    // Neither may hold NaN, or zeros of both signs. All three buffers are the caller's between two choices.
    __aicore__ __inline__ const Floats& Ranks() const { return ranks_; }
    __aicore__ __inline__ const Floats& Lists() const { return lists_; }
    __aicore__ __inline__ const Floats& Entries() const { return entries_; }
    __aicore__ __inline__ void RemoveNan(const Floats& ranks, int32_t count) const {
        RankNanLast(ranks, isNumber_, count);
    }

    __aicore__ __inline__ void Choose(uint32_t rows) {
        if (Grouped()) {
            KeepBestGroups(rows);
            ListCandidates(rows);
        }
        const Floats& candidates = Grouped() ? lists_ : ranks_;
        candidatePadding_.Apply(candidates, rows);
        OfCandidates().Run(entries_, candidates, places_, lists_, rows);
        Pick(chosenPlaces_, entries_, bestExperts_, kLabelField, rows * chosen_.pitch);
    }

    // The chosen experts' elements of a tile.
    __aicore__ __inline__ void Take(const Floats& dst, const Floats& values, const Tile& chosen) const {
        Pick(dst, values, chosenPlaces_.ReinterpretCast<int32_t>(), 0, chosen.Count());
    }

    // The ids are written as int32.
    __aicore__ __inline__ void TakeIds(const Floats& dst, const Tile& chosen) const {
        FromIntegers(dst, chosenPlaces_, chosen.Count());
        AscendC::Muls(dst, dst, 1.0f / sizeof(float), chosen.Count());
        AscendC::Sub(dst, dst, rowStarts_, chosen.Count());
        ToIntegers(dst, dst, chosen.Count());
    }

private:
    __aicore__ __inline__ Ranking OfCandidates() const { return {plan_.candidatePitch, plan_.k}; }
    __aicore__ __inline__ Ranking OfGroups() const { return {plan_.groupPitch, plan_.keptGroups}; }
    __aicore__ __inline__ uint32_t KeptPitch() const { return RoundUp(plan_.keptGroups, kBlockFloats); }

    // The sort of the kept groups has this pitch. Each row's labels lie below the last row's, so unpadded rows can
    // share a run.
    __aicore__ __inline__ uint32_t KeptSortPitch() const {
        return kSortLength % plan_.keptGroups == 0 && plan_.keptGroups == KeptPitch() ? plan_.keptGroups : kSortLength;
    }

    // Then Brcb gives each candidate its group's place, five times as fast as Gather.
    __aicore__ __inline__ bool GroupsAreBlocks() const {
        return plan_.groupSize == kBlockFloats && KeptPitch() * kBlockFloats == plan_.candidatePitch;
    }

    __aicore__ __inline__ void PrepareGroups(AscendC::TPipe& pipe) {
        const int32_t size = plan_.groupSize, rowBytes = tile_.pitch * sizeof(float), lanes = plan_.candidatePitch;
        const TileShape groups{tile_.rows, plan_.groups, plan_.groupPitch, 1};
        const TileShape kept{tile_.rows, plan_.keptGroups, KeptSortPitch(), 1};
        groupLabels_ = MakeGrid(pipe, groups, -rowBytes, -size * int32_t{sizeof(float)}).ReinterpretCast<float>();
        FromIntegers(groupLabels_, groupLabels_, groups.rows * groups.pitch);
        bestGroups_ = MakeGrid(pipe, kept, OfGroups().ListBytes(), kEntryBytes);
        keptGroups_ = MakeGrid(pipe, {kept.rows, kept.cols, KeptPitch(), 1}, kept.pitch * kEntryBytes, kEntryBytes);
        groupPadding_.Init(pipe, groups, entries_);
        keptPadding_.Init(pipe, kept, entries_);

        // Candidate c is member c % size of kept group c / size.
        members_ = MakeGrid(pipe, {1, plan_.candidates, plan_.candidatePitch, 1}, 0, 1).ReinterpretCast<float>();
        FromIntegers(members_, members_, lanes);
        AscendC::Adds(lists_, members_, 0.5f, lanes);
        AscendC::Muls(lists_, lists_, 1.0f / size, lanes);
        AscendC::Cast(entries_.ReinterpretCast<int32_t>(), lists_, AscendC::RoundMode::CAST_FLOOR, lanes);
        FromIntegers(lists_, entries_, lanes);
        AscendC::Axpy(members_, lists_, static_cast<float>(-size), lanes);
        AscendC::Muls(members_, members_, float{sizeof(float)}, lanes);
        if (GroupsAreBlocks()) return;
        groupOfCandidate_ = AllocateRepeats(pipe, tile_.rows * lanes).ReinterpretCast<int32_t>();
        AscendC::Muls(groupOfCandidate_, entries_.ReinterpretCast<int32_t>(), int32_t{sizeof(float)}, lanes);
        Continue(groupOfCandidate_, lanes, KeptPitch() * sizeof(float), tile_.rows * lanes);
    }

    // Leaves the kept groups' labels in lists_, the lowest group first.
    __aicore__ __inline__ void KeepBestGroups(uint32_t rows) {
        groupPadding_.Apply(lists_, rows);
        OfGroups().Run(entries_, lists_, groupLabels_, lists_, rows);
        const uint32_t count = rows * KeptSortPitch(), padded = RoundUp(count, kSortLength);
        Pick(lists_, entries_, bestGroups_, kLabelField, count);
        keptPadding_.Apply(lists_, rows);
        if (count < padded) AscendC::Duplicate(lists_[count], -__builtin_inff(), padded - count);
        SortRuns(entries_, lists_, groupLabels_, padded);
        Pick(lists_, entries_, keptGroups_, kScoreField, rows * KeptPitch());
    }

    // Leaves the candidates' ranks in lists_.
    __aicore__ __inline__ void ListCandidates(uint32_t rows) {
        const Tile tile{0, 0, rows, plan_.candidatePitch, plan_.candidatePitch};
        if (GroupsAreBlocks()) {
            AscendC::Brcb(places_, lists_, rows * KeptPitch() / 8, AscendC::BrcbRepeatParams(1, 8));
        } else {
            Pick(places_, lists_, groupOfCandidate_, 0, tile.Count());
        }
        Elementwise<Arithmetic::kSub>(Full(places_, tile), EachRow(members_), Full(places_, tile), tile);
        Pick(lists_, ranks_, ToIntegers(places_, places_, tile.Count()), 0, tile.Count());
    }

    const ChoicePlan& plan_;
    const TileShape tile_, chosen_;
    const Floats ranks_, entries_, lists_;
    // Of the candidates, and of the chosen experts.
    const Floats places_, chosenPlaces_;
    const Bits isNumber_;
    // The index in the tile of each row's first expert.
    const Floats rowStarts_;
    // Each sort leaves what goes on at these places in entries_.
    const Integers bestExperts_;
    Integers bestGroups_, keptGroups_;
    // Minus the place of each group's first expert, so that the lowest group sorts first.
    Floats groupLabels_;
    // These hold each candidate's offset in its group, and that of its group's label in lists_.
    Floats members_;
    Integers groupOfCandidate_;
    Padding groupPadding_, keptPadding_, candidatePadding_;
};

}  // namespace mindspeed_ops
