// For each row z of the scaled and capped logits that counts, with (m, s) from the forward and
// g = weights[row] * upstream / divisor:
//
//   dz = exp(z - m) * (g / s), less g at the label
//
// An absent factor of g is 1. A row that does not count is not read, and gets zeros. Each vector core takes a slice of
// the rows.
#include "batch.h"

namespace mindspeed_ops {

class CrossEntropyGrad {
public:
    __aicore__ __inline__ CrossEntropyGrad(AscendC::TPipe& pipe, const RowsTiling& plan, GM_ADDR logits, GM_ADDR labels,
                                           GM_ADDR dlogits)
        : plan_(plan),
          labels_(labels, plan),
          logitsIn_(pipe, plan, plan.form, logits, nullptr, &cap_),
          dlogitsOut_(pipe, plan, dlogits),
          values_(AllocateTile(pipe, plan.tile)),
          maximumBlocks_(AllocateFloats(pipe, kBatchRows * kBlockFloats)),
          factorBlocks_(AllocateFloats(pipe, kBatchRows * kBlockFloats)),
          stats_(AllocateFloats(pipe, 2 * kBatchRows)),
          g_(AllocateFloats(pipe, kBatchRows)),
          cap_(pipe, CapShape(plan, plan.form.softcap != 0)) {}

    __aicore__ __inline__ void Process(const Matrix& stats, const Matrix& weights, float scale) {
        for (TileWalk walk = Batches(plan_.rows, 2); !walk.Done(); walk.Advance()) {
            const Tile batch = walk.Current();
            Prepare(stats, weights, scale, batch);
            for (RunWalk run(labels_, RowsOf(batch)); run.Next();)
                run.Counts() ? Differentiate(run.Rows(), batch.col) : dlogitsOut_.PutZeros(values_, run.Rows());
        }
    }

private:
    __aicore__ __inline__ void Prepare(const Matrix& stats, const Matrix& weights, float scale, const Tile& batch) {
        const Tile down{0, 0, batch.cols, 1, 1};
        Load(stats_, stats, batch, maximumBlocks_);
        if (weights.Present()) {
            Load(g_, weights, batch.WithRows({0, 1}), factorBlocks_);
            AscendC::Muls(g_, g_, scale, kBatchRows);
        } else {
            AscendC::Duplicate(g_, scale, kBatchRows);
        }
        const Floats factors = stats_[kBatchRows];
        AscendC::Div(factors, g_, factors, kBatchRows);
        Spread(maximumBlocks_, stats_, down);
        Spread(factorBlocks_, factors, down);
    }

    __aicore__ __inline__ void Differentiate(const Range& rows, int64_t firstOfBatch) {
        logitsIn_.Start(rows);
        for (TileWalk walk(plan_.tile, rows, {0, plan_.classes}); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            const uint32_t slot = tile.row - firstOfBatch;
            logitsIn_.Next(values_, tile);
            ExpBelow(values_, maximumBlocks_[slot * kBlockFloats], tile);
            Scale(values_, PerRow(factorBlocks_[slot * kBlockFloats]), tile);
            for (uint32_t row = 0; row < tile.rows; ++row) {
                const int32_t place = labels_.PlaceIn(tile, row);
                if (place >= 0) values_.SetValue(place, values_.GetValue(place) - g_.GetValue(slot + row));
            }
            logitsIn_.TimesSlope(values_, tile);
            dlogitsOut_.Put(values_, tile);
        }
    }

    const RowsTiling& plan_;
    Labels labels_;
    LogitsReader logitsIn_;
    GradientWriter dlogitsOut_;
    Floats values_;
    // These have a value for each row of the batch.
    Floats maximumBlocks_, factorBlocks_, stats_, g_;
    const SoftCap cap_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_cross_entropy_grad(GM_ADDR logits, GM_ADDR labels, GM_ADDR stats,
                                                                   GM_ADDR weights, GM_ADDR upstream, GM_ADDR divisor,
                                                                   GM_ADDR dlogits, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::CrossEntropyTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    float scale = plan.upstreamType == kAbsent ? 1.0f : ReadScalar(upstream);
    if (plan.divisorType != kAbsent) scale /= ReadScalar(divisor);
    CrossEntropyGrad kernel(pipe, plan.logits, logits, labels, dlogits);
    const int64_t rows = plan.logits.rows;
    kernel.Process({stats, rows, kFloat32}, {weights, rows, plan.weightsType}, scale * plan.logits.form.scale);
}
