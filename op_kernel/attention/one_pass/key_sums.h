// The shares' terms of dk and dv are added in their order, and rounded.
#pragma once

#include "../row_io.h"
#include "shares.h"

namespace mindspeed_ops {

// A core takes up to this many floats at once, which is half a tile of scores.
constexpr uint32_t kHalfTileFloats = kTileScores / kVectorsPerCube;

__aicore__ __inline__ int64_t RowsInHalfTile(uint32_t channels) {
    return Least(kHalfTileFloats / RoundUp(channels, kPitchMultiple) / kBlockFloats * kBlockFloats, kRepeatFloats);
}

// A share has written its sums for these keys only.
struct KeyTerm {
    Range keys;
    int64_t block;
    bool startsStrip;
};

// This writes dk and dv for some keys of a strip. It overwrites half a tile of floats in `total`.
__aicore__ __inline__ void SumKeyTerms(RowIo& io, const Floats& total, const BackwardPlan& plan,
                                       const OnePassPlan& pass, const Task& strip, const Range& keys,
                                       const KeyTerm* terms, uint32_t count) {
    for (uint32_t operand = 0; operand < 2; ++operand) {
        const uint32_t channels = ChannelsOf(plan.shape, operand);
        const int64_t bandRows = RowsInHalfTile(channels);
        for (int64_t key = keys.begin; key < keys.end; key += bandRows) {
            const Tile all = TileOf(0, channels).WithRows(keys.Within({key, key + bandRows}));
            AscendC::Duplicate(total, 0.0f, all.Count());
            for (const KeyTerm* term = terms; term < terms + count; ++term) {
                const Range common = all.Rows().Within(term->keys);
                if (common.Empty()) continue;
                const Tile band = all.WithRows(common);
                const Floats part = total[(common.begin - key) * all.pitch];
                io.Fetch(KeySumsOf(plan.shape, pass, strip, term->block, term->startsStrip, operand), band);
                Floats sums = io.in.DeQue<float>();
                AscendC::Add(part, part, sums, band.Count());
                io.in.FreeTensor(sums);
            }
            if (operand == 0) AscendC::Muls(total, total, plan.scale, all.Count());
            io.Write(operand == 0 ? plan.dk : plan.dv, total, KeyRows(strip, all.Rows()), channels);
        }
    }
}

// This is the launch after the one pass. It finishes the strips that no block had to itself.
class KeySummer {
public:
    __aicore__ __inline__ KeySummer(AscendC::TPipe& pipe, const BackwardPlan& plan, const OnePassPlan& pass)
        : plan_(plan),
          pass_(pass),
          strips_(plan.shape, pass),
          io_(pipe, kHalfTileFloats),
          total_(AllocateFloats(pipe, kHalfTileFloats)) {}

    // The strips' keys are laid end to end, and each vector core takes a slice of them.
    __aicore__ __inline__ void Run() {
        Range mine = EvenSlice(strips_.AllKeys(), AscendC::GetBlockIdx(), kVectorsPerCube * AscendC::GetBlockNum());
        while (mine.end > 0 && strips_.Next()) {
            const Task strip = strips_.Current();
            const Range panel = PanelOf(pass_, strip.sequence);
            const Range keys = panel.Within({panel.begin + mine.begin, panel.begin + mine.end});
            mine = {mine.begin - panel.Size(), mine.end - panel.Size()};
            if (!keys.Empty() && FindTerms(strip.sequence))
                SumKeyTerms(io_, total_, plan_, pass_, strip, keys, terms_, count_);
        }
    }

private:
    // This is false if the strip is finished already.
    __aicore__ __inline__ bool FindTerms(const Sequence& sequence) {
        count_ = 0;
        for (int64_t block = strips_.FirstBlock(); block < pass_.blocks; ++block) {
            const Range stretch = strips_.StretchOf(block);
            if (strips_.IsWholeIn(stretch)) return false;
            if (stretch.begin >= strips_.Costs().end) break;
            const Range rows = strips_.RowsIn(stretch);
            if (rows.Empty()) continue;
            terms_[count_++] = {KeysSeen(plan_.shape, pass_, sequence, rows), block, rows.begin == strips_.FirstRow()};
        }
        return true;
    }

    const BackwardPlan& plan_;
    const OnePassPlan& pass_;
    Strips strips_;
    RowIo io_;
    Floats total_;
    // These belong to the current strip.
    KeyTerm terms_[kMaxCubeCores];
    uint32_t count_ = 0;
};

}  // namespace mindspeed_ops
