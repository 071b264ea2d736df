// What the backward needs of each row before its scores: lse, and delta = dO . O - dlse.
//
// O is out plus its residual. With out alone a row of dS would not sum to zero, and that sum would multiply whatever
// the keys share. A sink's gradient is the sum, over its head's rows, of -exp(sink - lse) delta.
#pragma once

#include "../common/vector/select.h"
#include "row_io.h"

namespace mindspeed_ops {

// This gives each row its kStatisticsFloats. It writes whole groups of eight rows.
__aicore__ __inline__ void SpreadStatistics(const Floats& dst, const Floats& lse, const Floats& deltas, int64_t rows) {
    const AscendC::BrcbRepeatParams everyOtherBlock(2, 16);
    const uint8_t repeats = CeilDiv(rows, kBlockFloats);
    AscendC::Brcb(dst, lse, repeats, everyOtherBlock);
    AscendC::Brcb(dst[kBlockFloats], deltas, repeats, everyOtherBlock);
}

struct RowStatistics {
    const BackwardPlan& plan;
    RowIo& io;
    // Find overwrites these: a band of rows in each of the first two, and a repeat for each of its rows in the third.
    Floats outputs;
    Floats other;
    Floats scratch;

    // It takes up to a repeat of rows, and each result needs room for as many.
    __aicore__ __inline__ void Find(const Floats& lse, const Floats& deltas, const Task& task, const Range& rows,
                                    int64_t bandRows) const {
        for (int64_t row = rows.begin; row < rows.end; row += bandRows)
            FindDots(deltas[row - rows.begin], QueryRows(plan.shape, task, rows.Within({row, row + bandRows})));
        const HeadRows place = QueryRows(plan.shape, task, rows);
        const int32_t count = rows.Size();
        io.ReadEach(lse, plan.lse, place);
        if (plan.dLse.type != kAbsent) {
            io.ReadEach(scratch, plan.dLse, place);
            AscendC::Sub(deltas, deltas, scratch, count);
        }
        ClearEmptyRows(lse, deltas, count);
        if (plan.dSinks.type == kAbsent) return;
        io.ReadSinks(scratch, plan, task, rows);
        AscendC::Sub(scratch, scratch, lse, count);
        AscendC::Exp(scratch, scratch, count);
        AscendC::Mul(scratch, scratch, deltas, count);
        AscendC::Muls(scratch, scratch, -1.0f, count);
        io.WriteEach(plan.dSinks, scratch, place);
    }

private:
    __aicore__ __inline__ void FindDots(const Floats& dots, const HeadRows& rows) const {
        const Tile tile = TileOf(rows.rows.Size(), plan.shape.valueDim);
        io.Read(outputs, plan.out, rows, tile.cols);
        if (plan.residual.type != kAbsent) {
            io.Read(other, plan.residual, rows, tile.cols);
            AscendC::Add(outputs, outputs, other, tile.Count());
        }
        io.Read(other, plan.dOut, rows, tile.cols);
        RowDots(dots, outputs, other, scratch, tile);
    }

    // Their masked scores less an lse of -inf would be NaN, and so is the gradient that a merge may give that lse.
    __aicore__ __inline__ void ClearEmptyRows(const Floats& lse, const Floats& deltas, uint32_t count) const {
        const Bits isEmpty = other.ReinterpretCast<uint8_t>();
        Where(isEmpty, lse, AscendC::CMPMODE::EQ, -kInfinity, count);
        AscendC::Duplicate(scratch, 0.0f, kRepeatFloats);
        AscendC::Select(lse, isEmpty, scratch, lse, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
        AscendC::Select(deltas, isEmpty, scratch, deltas, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
    }
};

}  // namespace mindspeed_ops
