// What the backward needs of each row before it starts: lse, and dO . O. A sink's gradient is the sum, over its head's
// rows, of -exp(sink - lse) dO . O.
#pragma once

#include "row_io.h"

namespace mindspeed_ops {

// Those of a task's key head, from the first row of its sequence on.
__aicore__ __inline__ Matrix StatisticsOf(const AttentionPlan& plan, const Task& task) {
    return Matrix{At(plan.statistics), kStatisticsFloats, kFloat32}.From(
        (task.keyHead * plan.allQueries + task.sequence.firstToken) * plan.shape.group, 0);
}

class RowStatistics {
public:
    __aicore__ __inline__ RowStatistics(AscendC::TPipe& pipe, const AttentionPlan& plan)
        : plan_(plan),
          io_(pipe, RowIo::kOutFloats),
          out_(AllocateFloats(pipe, RowIo::kOutFloats + kBankSkewFloats)),
          dOut_(AllocateFloats(pipe, RowIo::kOutFloats)),
          scratch_(AllocateFloats(pipe, kRepeatFloats * kRepeatFloats)),
          lse_(AllocateFloats(pipe, kRepeatFloats)),
          dots_(AllocateFloats(pipe, kRepeatFloats)) {}

    __aicore__ __inline__ void Run() {
        TaskWalk<false> tasks(plan_.shape, kVectorsPerCube * RowIo::BandRows(plan_.shape.valueDim), 1);
        for (Task task; tasks.Next(task);) {
            const Range rows = HalfOf(task.owned);
            if (!rows.Empty()) Prepare(task, rows);
        }
    }

private:
    __aicore__ __inline__ void Prepare(const Task& task, const Range& rows) {
        const HeadRows place = QueryRows(plan_.shape, task, rows);
        const int32_t count = rows.Size();
        const Tile tile = TileOf(count, plan_.shape.valueDim);
        io_.Read(out_, plan_.out, place, tile.cols);
        io_.Read(dOut_, plan_.dOut, place, tile.cols);
        io_.ReadEach(lse_, plan_.lse, place);
        RowDots(dots_, out_, dOut_, scratch_, tile);
        const AscendC::BrcbRepeatParams everyOtherBlock(2, 16);
        AscendC::Brcb(scratch_, lse_, (count + 7) / 8, everyOtherBlock);
        AscendC::Brcb(scratch_[kBlockFloats], dots_, (count + 7) / 8, everyOtherBlock);
        io_.Write(StatisticsOf(plan_, task).From(rows.begin, 0), scratch_, TileOf(count, kStatisticsFloats));
        if (plan_.dSinks.type == kAbsent) return;
        io_.ReadSinks(scratch_, plan_, task, rows);
        AscendC::Sub(scratch_, scratch_, lse_, count);
        AscendC::Exp(scratch_, scratch_, count);
        AscendC::Mul(scratch_, scratch_, dots_, count);
        AscendC::Muls(scratch_, scratch_, -1.0f, count);
        io_.WriteEach(plan_.dSinks, scratch_, place);
    }

    const AttentionPlan& plan_;
    RowIo io_;
    Floats out_;
    Floats dOut_;
    Floats scratch_;
    Floats lse_;
    Floats dots_;
};

}  // namespace mindspeed_ops
