// The cross entropy's results for a batch of rows.
#pragma once

#include "logits.h"

namespace mindspeed_ops {

// Visits a core's rows a batch at a time, as columns of a matrix that has `values` rows.
__aicore__ __inline__ TileWalk Batches(int64_t rows, uint32_t values) {
    return TileWalk({values, kBatchRows, kBatchRows, 1}, {0, values}, CoreSlice(rows));
}

__aicore__ __inline__ Range RowsOf(const Tile& batch) {
    return {batch.col, batch.col + batch.cols};
}

// losses = (m - picked) + ln(s), for a batch's stats. It overwrites `picked`.
__aicore__ __inline__ void ToLosses(const Floats& picked, const Floats& stats, const Floats& scratch) {
    AscendC::Sub(picked, stats, picked, kBatchRows);
    AscendC::Ln(scratch, stats[kBatchRows], kBatchRows);
    AscendC::Add(picked, picked, scratch, kBatchRows);
}

class LossBatch {
public:
    // Gives every row what makes a loss of zero.
    __aicore__ __inline__ void Begin() {
        AscendC::Duplicate(stats_, 0.0f, kBatchRows);
        AscendC::Duplicate(stats_[kBatchRows], 1.0f, kBatchRows);
        AscendC::Duplicate(picked_, 0.0f, kBatchRows);
        AscendC::Duplicate(counted_, 0.0f, kBatchRows);
    }

    __aicore__ __inline__ void End(const Tile& batch, GM_ADDR losses, GM_ADDR counted, GM_ADDR stats) {
        if (plan_.classes == plan_.allClasses) ToLosses(picked_, stats_, staging_);
        Store({stats, plan_.rows, kFloat32}, stats_, batch, staging_);
        Store({losses, plan_.rows, kFloat32}, picked_, batch.WithRows({0, 1}), staging_);
        Store({counted, plan_.rows, kFloat32}, counted_, batch.WithRows({0, 1}), staging_);
    }

    const Labels labels;

protected:
    __aicore__ __inline__ LossBatch(AscendC::TPipe& pipe, const RowsTiling& plan, GM_ADDR labelData)
        : labels(labelData, plan),
          plan_(plan),
          stats_(AllocateFloats(pipe, 2 * kBatchRows)),
          picked_(AllocateFloats(pipe, kBatchRows)),
          counted_(AllocateFloats(pipe, kBatchRows)),
          staging_(AllocateFloats(pipe, 2 * kBatchRows)) {}

    // Keeps the logits of the labels that lie in a tile, whose first row has this slot.
    __aicore__ __inline__ void Pick(const Floats& values, const Tile& tile, uint32_t slot) {
        for (uint32_t row = 0; row < tile.rows; ++row) {
            const int32_t place = labels.PlaceIn(tile, row);
            if (place >= 0) picked_.SetValue(slot + row, values.GetValue(place));
        }
    }

    __aicore__ __inline__ void Record(uint32_t slot, float maximum, float sum) {
        stats_.SetValue(slot, maximum);
        stats_.SetValue(kBatchRows + slot, sum);
        counted_.SetValue(slot, 1.0f);
    }

    const RowsTiling& plan_;

private:
    const Floats stats_, picked_, counted_, staging_;
};

}  // namespace mindspeed_ops
