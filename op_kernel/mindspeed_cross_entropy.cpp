// For each row x of the logits that counts, with m = max(x) and s = sum(exp(x - m)):
//
//   loss = (m - x[label]) + ln(s),    counted = 1,    stats = (m, s)
//
// A row is read once, in strips: when a strip raises m, the s so far is multiplied by exp(old m - new m). A row that
// does not count is not read, and its loss and `counted` are zero. Each vector core takes a slice of the rows.
#include "cross_entropy/base.h"

namespace mindspeed_ops {

class CrossEntropy {
public:
    __aicore__ __inline__ CrossEntropy(AscendC::TPipe& pipe, const CrossEntropyTiling& plan, GM_ADDR logits,
                                       GM_ADDR labels)
        : plan_(plan),
          labels_(labels, plan),
          logitsIn_(pipe, {logits, plan.classes, plan.logitsType}, plan.tile),
          values_(AllocateTile(pipe, plan.tile)),
          scratch_(AllocateFloats(pipe, plan.tile.rows * kRepeatFloats + kHalfRowFloats)),
          blocks_(AllocateFloats(pipe, kBatchRows * kBlockFloats)),
          maxima_(AllocateFloats(pipe, kBatchRows)),
          sums_(AllocateFloats(pipe, kBatchRows)),
          ofStrip_(AllocateFloats(pipe, kBatchRows)),
          stats_(AllocateFloats(pipe, 2 * kBatchRows)),
          picked_(AllocateFloats(pipe, kBatchRows)),
          counted_(AllocateFloats(pipe, kBatchRows)) {}

    __aicore__ __inline__ void Process(const Matrix& losses, const Matrix& counted, const Matrix& stats) {
        for (TileWalk walk = Batches(plan_, 2); !walk.Done(); walk.Advance()) {
            const Tile batch = walk.Current();
            // What gives a loss of zero.
            AscendC::Duplicate(stats_, 0.0f, kBatchRows);
            AscendC::Duplicate(stats_[kBatchRows], 1.0f, kBatchRows);
            AscendC::Duplicate(picked_, 0.0f, kBatchRows);
            AscendC::Duplicate(counted_, 0.0f, kBatchRows);
            for (Range left = RowsOf(batch); !left.Empty();) {
                const Range run = labels_.Run(left);
                if (labels_.Counts(run.begin)) Read(run, batch.col);
                left.begin = run.end;
            }
            AscendC::Sub(picked_, stats_, picked_, kBatchRows);
            AscendC::Ln(ofStrip_, stats_[kBatchRows], kBatchRows);
            AscendC::Add(picked_, picked_, ofStrip_, kBatchRows);
            Store(stats, stats_, batch, blocks_);
            Store(losses, picked_, batch.WithRows({0, 1}), blocks_);
            Store(counted, counted_, batch.WithRows({0, 1}), blocks_);
        }
    }

private:
    __aicore__ __inline__ void Read(const Range& rows, int64_t firstOfBatch) {
        // Finite, so that a strip of nothing but -inf adds zero and not NaN.
        constexpr float kLowest = -3.40282347e38f;
        logitsIn_.Start(rows, {0, plan_.classes});
        for (TileWalk walk(plan_.tile, rows, {0, plan_.classes}); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            const uint32_t slot = tile.row - firstOfBatch;
            if (tile.col == 0) {
                AscendC::Duplicate(maxima_, kLowest, tile.rows);
                AscendC::Duplicate(sums_, 0.0f, tile.rows);
            }
            logitsIn_.Next(values_, tile);
            for (uint32_t row = 0; row < tile.rows; ++row) {
                const int32_t place = labels_.PlaceIn(tile, row);
                if (place >= 0) picked_.SetValue(slot + row, values_.GetValue(place));
            }
            Accumulate(tile);
            // The scalar unit moves these, since a vector's destination must start on a block.
            for (uint32_t row = 0; tile.col + tile.cols == plan_.classes && row < tile.rows; ++row) {
                stats_.SetValue(slot + row, maxima_.GetValue(row));
                stats_.SetValue(kBatchRows + slot + row, sums_.GetValue(row));
                counted_.SetValue(slot + row, 1.0f);
            }
        }
    }

    __aicore__ __inline__ void Accumulate(const Tile& tile) {
        const int32_t rows = tile.rows;
        ReduceRows<Arithmetic::kMax>(ofStrip_, values_, scratch_, tile);
        AscendC::Max(ofStrip_, ofStrip_, maxima_, rows);
        if (tile.col > 0) {
            AscendC::Sub(maxima_, maxima_, ofStrip_, rows);
            AscendC::Exp(maxima_, maxima_, rows);
            AscendC::Mul(sums_, sums_, maxima_, rows);
        }
        CopyFloats(maxima_, ofStrip_, RoundUp(tile.rows, kBlockFloats));
        Spread(blocks_, maxima_, tile);
        ExpBelow(values_, blocks_, tile);
        ReduceRows<Arithmetic::kAdd>(ofStrip_, values_, scratch_, tile);
        AscendC::Add(sums_, sums_, ofStrip_, rows);
    }

    const CrossEntropyTiling& plan_;
    Labels labels_;
    TileReader logitsIn_;
    Floats values_, scratch_, blocks_;
    // For each row of the tile.
    Floats maxima_, sums_, ofStrip_;
    // For each row of the batch.
    Floats stats_, picked_, counted_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_cross_entropy(GM_ADDR logits, GM_ADDR labels, GM_ADDR losses,
                                                              GM_ADDR counted, GM_ADDR stats, GM_ADDR workspace,
                                                              GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::CrossEntropyTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    CrossEntropy kernel(pipe, plan, logits, labels);
    kernel.Process({losses, plan.rows, kFloat32}, {counted, plan.rows, kFloat32}, {stats, plan.rows, kFloat32});
}
