// Rows of logits: which of them count, how they are read, and how their gradient is written.
#pragma once

#include "../common/vector/id_list.h"
#include "../common/vector/soft_cap.h"
#include "base.h"

namespace mindspeed_ops {

// Labels may hold anything. One counts only if it is a class, and is not ignore_index.
class Labels {
public:
    __aicore__ __inline__ Labels(GM_ADDR data, const RowsTiling& plan) : list_{data, plan.labelBytes}, plan_(plan) {}

    // The class of one of a row's labels, or -1 if that does not count.
    __aicore__ __inline__ int64_t ClassOf(int64_t row, int64_t pick) const {
        const int64_t label = list_.Below(plan_.allClasses, row * plan_.picks + pick);
        return label == plan_.ignoreIndex ? -1 : label;
    }

    // A row counts if any of its labels does. A label that only masks need not be a class.
    __aicore__ __inline__ bool Counts(int64_t row) const {
        if (plan_.picks == 0) return !list_.Present() || list_.At(row) != plan_.ignoreIndex;
        for (int64_t pick = 0; pick < plan_.picks; ++pick) {
            if (ClassOf(row, pick) >= 0) return true;
        }
        return false;
    }

    // Where the one label of one of the tile's rows lies in the tile, or -1 if another tile has it.
    __aicore__ __inline__ int32_t PlaceIn(const Tile& tile, uint32_t row) const {
        const int64_t col = list_.At(tile.row + row) - plan_.firstClass - tile.col;
        return col >= 0 && col < tile.cols ? static_cast<int32_t>(row * tile.pitch + col) : -1;
    }

    __aicore__ __inline__ int64_t EndOfBatch(int64_t row) const {
        return (row / plan_.batchRows + 1) * plan_.batchRows;
    }

private:
    IdList list_;
    const RowsTiling& plan_;
};

// Visits runs of rows that lie in one batch, and that all count or all do not.
class RunWalk {
public:
    __aicore__ __inline__ RunWalk(const Labels& labels, const Range& rows)
        : labels_(labels), end_(rows.end), run_{rows.begin, rows.begin} {}

    __aicore__ __inline__ bool Next() {
        if (run_.end >= end_) return false;
        run_ = {run_.end, run_.end + 1};
        counts_ = labels_.Counts(run_.begin);
        const int64_t limit = Least(end_, labels_.EndOfBatch(run_.begin));
        while (run_.end < limit && labels_.Counts(run_.end) == counts_) ++run_.end;
        return true;
    }

    __aicore__ __inline__ const Range& Rows() const { return run_; }
    __aicore__ __inline__ bool Counts() const { return counts_; }

private:
    const Labels& labels_;
    int64_t end_;
    Range run_;
    bool counts_ = false;
};

__aicore__ __inline__ TileWalk StripsOf(const RowsTiling& plan, int64_t row) {
    return TileWalk(plan.tile, {row, row + 1}, {0, plan.classes});
}

// A SoftCap that is never applied gets next to no room.
__aicore__ __inline__ TileShape CapShape(const RowsTiling& plan, bool isApplied) {
    return isApplied ? plan.tile : TileShape{1, kRepeatFloats, kRepeatFloats, 1};
}

// Streams the tiles of a run of rows, and turns them into z. Several readers may share one SoftCap.
class LogitsReader {
public:
    __aicore__ __inline__ LogitsReader(AscendC::TPipe& pipe, const RowsTiling& plan, const LogitsForm& form,
                                       GM_ADDR logits, GM_ADDR bias, const SoftCap* cap)
        : plan_(plan),
          form_(form),
          cap_(cap),
          logitsIn_(pipe, {logits, plan.pitch, form.type}, plan.tile),
          biasIn_(pipe, {bias, 0, form.biasType}, plan.tile) {}

    __aicore__ __inline__ void Start(const Range& run) {
        const int64_t first = run.begin / plan_.batchRows * plan_.batchStep + run.begin % plan_.batchRows;
        logitsIn_.Start({first, first + run.Size()}, {0, plan_.classes});
        biasIn_.Start(run, {0, plan_.classes});
    }

    // This serves logits that have no bias.
    __aicore__ __inline__ void Next(const Floats& z, const Tile& tile) {
        logitsIn_.Next(z, tile);
        ScaleAndCap(z, tile);
    }

    // With a bias, a tile has one row.
    __aicore__ __inline__ void Next(const Floats& z, const Floats& scratch, const Tile& strip) {
        logitsIn_.Next(z, strip);
        if (biasIn_.Present()) {
            biasIn_.Next(scratch, strip);
            AscendC::Add(z, z, scratch, strip.Count());
        }
        ScaleAndCap(z, strip);
    }

    // Takes a gradient back through the cap of the last tile that was read. The caller folds the scale into its
    // factors.
    __aicore__ __inline__ void TimesSlope(const Floats& dz, const Tile& tile) const {
        if (form_.softcap != 0) AscendC::Mul(dz, dz, cap_->Slope(tile.Count()), tile.Count());
    }

private:
    __aicore__ __inline__ void ScaleAndCap(const Floats& z, const Tile& tile) const {
        if (form_.scale != 1) AscendC::Muls(z, z, form_.scale, tile.Count());
        if (form_.softcap != 0) cap_->Apply(z, form_.softcap, tile.Count());
    }

    const RowsTiling& plan_;
    const LogitsForm form_;
    const SoftCap* cap_;
    TileReader logitsIn_;
    TileReader biasIn_;
};

// Writes tiles of the logits' gradient to their slabs. With several slabs a row is long, so a tile has just one.
class GradientWriter {
public:
    __aicore__ __inline__ GradientWriter(AscendC::TPipe& pipe, const RowsTiling& plan, GM_ADDR dlogits)
        : plan_(plan), out_(pipe, {dlogits, plan.slabs.pitch, plan.gradientType}, plan.tile) {}

    __aicore__ __inline__ bool Present() const { return out_.Present(); }

    __aicore__ __inline__ void Put(const Floats& values, const Tile& tile) {
        const Slabs& slabs = plan_.slabs;
        for (uint32_t done = 0; done < tile.cols;) {
            const int64_t slab = Least((tile.col + done) / slabs.classes, slabs.count - 1);
            const int64_t col = tile.col + done - slab * slabs.classes;
            uint32_t cols = tile.cols - done;
            if (slab < slabs.count - 1) cols = static_cast<uint32_t>(Least<int64_t>(cols, slabs.classes - col));
            const uint32_t pitch = tile.rows == 1 ? cols : tile.pitch;
            out_.Put(values[done], {slab * plan_.slabRows + tile.row, col, tile.rows, cols, pitch});
            done += cols;
        }
    }

    __aicore__ __inline__ void PutZeros(const Floats& scratch, const Range& rows) {
        TileWalk walk(plan_.tile, rows, {0, plan_.classes});
        AscendC::Duplicate(scratch, 0.0f, walk.Current().Count());
        for (; !walk.Done(); walk.Advance()) Put(scratch, walk.Current());
    }

private:
    const RowsTiling& plan_;
    TileWriter out_;
};

}  // namespace mindspeed_ops
