// The statistics of rows that fit a tile whole, many at a time.
#pragma once

#include "batch.h"

namespace mindspeed_ops {

class ShortRows : public LossBatch {
public:
    __aicore__ __inline__ ShortRows(AscendC::TPipe& pipe, const CrossEntropyTiling& plan, GM_ADDR logits,
                                    GM_ADDR labels)
        : LossBatch(pipe, plan, labels),
          values_(AllocateTile(pipe, plan.tile)),
          logitsIn_(pipe, {logits, plan.classes, plan.logitsType}, plan.tile),
          scratch_(AllocateFloats(pipe, plan.tile.rows * kRepeatFloats + kHalfRowFloats)),
          blocks_(AllocateFloats(pipe, kBatchRows * kBlockFloats)),
          maxima_(AllocateFloats(pipe, kBatchRows)),
          sums_(AllocateFloats(pipe, kBatchRows)) {}

    __aicore__ __inline__ void Read(const Range& rows, int64_t firstOfBatch) {
        logitsIn_.Start(rows, {0, plan_.classes});
        for (TileWalk walk(plan_.tile, rows, {0, plan_.classes}); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            const uint32_t slot = tile.row - firstOfBatch;
            logitsIn_.Next(values_, tile);
            Pick(values_, tile, slot);
            ReduceRows<Arithmetic::kMax>(maxima_, values_, scratch_, tile);
            AscendC::Maxs(maxima_, maxima_, float{kLowestLogit}, static_cast<int32_t>(tile.rows));
            Spread(blocks_, maxima_, tile);
            ExpBelow(values_, blocks_, tile);
            ReduceRows<Arithmetic::kAdd>(sums_, values_, scratch_, tile);
            // The scalar unit moves these, since a vector's destination must start on a block.
            for (uint32_t row = 0; row < tile.rows; ++row)
                Record(slot + row, maxima_.GetValue(row), sums_.GetValue(row));
        }
    }

    __aicore__ __inline__ void Skip(const Range&) {}

private:
    const Floats values_;
    TileReader logitsIn_;
    const Floats scratch_;
    // For each row of the tile.
    const Floats blocks_, maxima_, sums_;
};

}  // namespace mindspeed_ops
