// The launch after the backward's one pass. It adds the shares' terms of dk and dv in their order, and rounds them.
#pragma once

#include "vector.h"

namespace mindspeed_ops {

class KeySummer {
    struct Term {
        Range keys;
        int64_t block;
        bool startsStrip;
    };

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
            if (keys.Empty()) continue;
            FindTerms(strip.sequence);
            for (uint32_t operand = 0; operand < 2; ++operand) {
                const int64_t bandRows = RowsInHalfTile(ChannelsOf(plan_.shape, operand));
                for (int64_t key = keys.begin; key < keys.end; key += bandRows)
                    Sum(strip, keys.Within({key, key + bandRows}), operand);
            }
        }
    }

private:
    __aicore__ __inline__ void FindTerms(const Sequence& sequence) {
        count_ = 0;
        for (int64_t block = strips_.FirstBlock(); block < pass_.blocks; ++block) {
            const Range stretch = strips_.StretchOf(block);
            if (stretch.begin >= strips_.Costs().end) return;
            const Range rows = strips_.RowsIn(stretch);
            if (rows.Empty()) continue;
            terms_[count_++] = {KeysSeen(plan_.shape, pass_, sequence, rows), block, rows.begin == strips_.FirstRow()};
        }
    }

    __aicore__ __inline__ void Sum(const Task& strip, const Range& keys, uint32_t operand) {
        const Tile all = TileOf(keys.Size(), ChannelsOf(plan_.shape, operand));
        AscendC::Duplicate(total_, 0.0f, all.Count());
        for (uint32_t i = 0; i < count_; ++i) {
            const Term& term = terms_[i];
            const Range common = keys.Within(term.keys);
            if (common.Empty()) continue;
            const Tile band = all.WithRows(common);
            const Floats total = total_[(common.begin - keys.begin) * all.pitch];
            io_.Fetch(KeySumsOf(plan_.shape, pass_, strip, term.block, term.startsStrip, operand), band);
            Floats sums = io_.in.DeQue<float>();
            AscendC::Add(total, total, sums, band.Count());
            io_.in.FreeTensor(sums);
        }
        if (operand == 0) AscendC::Muls(total_, total_, plan_.scale, all.Count());
        io_.Write(operand == 0 ? plan_.dk : plan_.dv, total_, KeyRows(strip, keys), all.cols);
    }

    const BackwardPlan& plan_;
    const OnePassPlan& pass_;
    Strips strips_;
    RowIo io_;
    Floats total_;
    // These belong to the current strip.
    Term terms_[kMaxCubeCores];
    uint32_t count_ = 0;
};

}  // namespace mindspeed_ops
