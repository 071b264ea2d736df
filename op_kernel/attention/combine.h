// Joins the results of the splits of the keys, in their order: out = sum of exp(lse_s - lse) out_s.
#pragma once

#include "softmax.h"

namespace mindspeed_ops {

class SplitCombiner {
public:
    __aicore__ __inline__ SplitCombiner(AscendC::TPipe& pipe, const AttentionPlan& plan)
        : plan_(plan),
          io_(pipe, RowIo::kOutFloats),
          outputs_(AllocateFloats(pipe, RowIo::kOutFloats + kBankSkewFloats)),
          part_(AllocateFloats(pipe, RowIo::kOutFloats)),
          scratch_(AllocateFloats(pipe, kRepeatFloats * kBlockFloats)),
          weights_(AllocateFloats(pipe, kMaxSplits * kRepeatFloats)),
          maxima_(AllocateFloats(pipe, kRepeatFloats)),
          totals_(AllocateFloats(pipe, kRepeatFloats)) {}

    __aicore__ __inline__ void Run() {
        // The splits of this walk are the bands of a task's rows.
        const int64_t bandRows = kVectorsPerCube * RowIo::BandRows(plan_.shape.valueDim);
        TaskWalk<false> tasks(plan_.shape, plan_.owned, CeilDivide(plan_.owned, bandRows), plan_.wholeTasks);
        for (Task task; tasks.Next(task);) {
            const int64_t first = task.owned.begin + task.split * bandRows;
            if (task.isWhole || first >= task.owned.end) continue;
            const Range rows = HalfOf(task.owned.Within({first, first + bandRows}));
            if (!rows.Empty()) Combine(QueryRows(plan_.shape, task, rows));
        }
    }

private:
    __aicore__ __inline__ void Combine(const HeadRows& rows) {
        const int32_t count = rows.rows.Size();
        const Tile tile = TileOf(count, plan_.shape.valueDim);
        HeadTensor lse = plan_.splitLse, out = plan_.splitOut;
        AscendC::Duplicate(maxima_, kLowest, count);
        for (uint32_t split = 0; split < plan_.splits; ++split, lse.address += plan_.splitLseStride * sizeof(float)) {
            io_.ReadEach(weights_[split * kRepeatFloats], lse, rows);
            AscendC::Max(maxima_, maxima_, weights_[split * kRepeatFloats], count);
        }
        AscendC::Duplicate(totals_, 0.0f, count);
        AscendC::Duplicate(outputs_, 0.0f, tile.Count());
        for (uint32_t split = 0; split < plan_.splits; ++split, out.address += plan_.splitOutStride * sizeof(float)) {
            const Floats weights = weights_[split * kRepeatFloats];
            AscendC::Sub(weights, weights, maxima_, count);
            AscendC::Exp(weights, weights, count);
            AscendC::Add(totals_, totals_, weights, count);
            Spread(scratch_, weights, tile);
            io_.Read(part_, out, rows, tile.cols);
            Sweep<Arithmetic::kMulAdd>(Full(outputs_, tile), Full(part_, tile), PerRow(scratch_), tile);
        }
        Normalize(maxima_, totals_, scratch_, count, kInfinity);
        io_.WriteEach(plan_.lse, maxima_, rows);
        Spread(scratch_, totals_, tile);
        Scale(outputs_, PerRow(scratch_), tile);
        io_.Write(plan_.out, outputs_, rows, tile.cols);
    }

    const AttentionPlan& plan_;
    RowIo io_;
    Floats outputs_;
    Floats part_;
    Floats scratch_;
    // A repeat for each split.
    Floats weights_;
    Floats maxima_;
    Floats totals_;
};

}  // namespace mindspeed_ops
