// The vector cores' two stages of the forward: an online softmax. For each row, with m its maximum so far:
//
//   Softmax    m' = max(m, max S);  P = exp(S - m');  l = exp(m - m') l + sum P
//   Collect    O = exp(m - m') O + P v, and after the last step out = O / l
//
// Each core takes half of the rows, and keeps their O in UB. A sink is where m and l start.
//
// O is divided by the sum of P as it is rounded for the cube, so that a row's weights add up to one. Otherwise whatever
// the values share would come out wrong in O, and the backward would carry that error into dq and dk. lse takes the sum
// from before the rounding.
#pragma once

#include "logits.h"

namespace mindspeed_ops {

// The maxima become lse = m + ln l, or `ifEmpty` for a row with no keys. It takes 3 * kMaxCoreRows floats of scratch.
__aicore__ __inline__ void FindLse(const Floats& maxima, const Floats& totals, const Floats& scratch, int32_t rows,
                                   float ifEmpty) {
    const Floats other = scratch[kMaxCoreRows];
    const Bits isEmpty = other[kMaxCoreRows].ReinterpretCast<uint8_t>();
    Where(isEmpty, totals, AscendC::CMPMODE::EQ, 0.0f, rows);
    AscendC::Maxs(scratch, totals, 1.0f, rows);
    AscendC::Ln(scratch, scratch, rows);
    AscendC::Add(maxima, maxima, scratch, rows);
    AscendC::Duplicate(other, ifEmpty, rows);
    AscendC::Select(maxima, isEmpty, other, maxima, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE,
                    static_cast<uint32_t>(rows));
}

// l becomes 1 / l. Its largest term is exp(0), so only an empty row's is below one.
__aicore__ __inline__ void Invert(const Floats& totals, const Floats& scratch, int32_t rows) {
    AscendC::Maxs(totals, totals, 1.0f, rows);
    AscendC::Duplicate(scratch, 1.0f, rows);
    AscendC::Div(totals, scratch, totals, rows);
}

// Writes a band of out, and its residual if the plan has one. It overwrites as many floats of scratch.
__aicore__ __inline__ void WriteOut(RowIo& io, const ForwardPlan& plan, const Floats& values, const Floats& scratch,
                                    const HeadRows& rows) {
    const uint32_t channels = plan.shape.valueDim;
    if (plan.residual.type == kAbsent) return io.Write(plan.out, values, rows, channels);
    io.WriteRounded(plan.out, values, scratch, rows, channels);
    AscendC::Sub(scratch, values, scratch, TileOf(rows.rows.Size(), channels).Count());
    io.Write(plan.residual, scratch, rows, channels);
}

// Each block of eight floats gives one result. The repeats of src lie `repeatBlocks` apart.
template <Arithmetic op>
__aicore__ __inline__ void ReduceBlocks(const Floats& dst, const Floats& src, int32_t repeats,
                                        int32_t repeatBlocks = 8) {
    constexpr int32_t lanes = kRepeatFloats;
    if constexpr (op == Arithmetic::kAdd) {
        AscendC::BlockReduceSum(dst, src, repeats, lanes, 1, 1, repeatBlocks);
    } else {
        AscendC::BlockReduceMax(dst, src, repeats, lanes, 1, 1, repeatBlocks);
    }
}

// Without values it only finds lse.
template <typename Source, bool hasValues = true>
class OnlineSoftmax {
    static constexpr uint32_t kBandFloats = 8192;
    static constexpr uint32_t kMaxBandRows = 48;
    static_assert(kBandFloats / kMaxInnerTile == kBlockFloats, "a band's statistics are whole blocks, or half of one");

public:
    static constexpr bool kOnCube = false;

    // The scores, the outputs and the rest each have a third of UB, and so banks of their own.
    __aicore__ __inline__ OnlineSoftmax(AscendC::TPipe& pipe, const ForwardPlan& plan, const Source& source)
        : plan_(plan),
          source_(source),
          outputs_(AllocateFloats(pipe, kAttentionSumFloats / kVectorsPerCube)),
          io_(pipe, kBandFloats),
          scratch_(AllocateFloats(pipe, kBandFloats / 2)),
          rowBlocks_(AllocateFloats(pipe, kMaxBandRows * kBlockFloats)),
          logits_(pipe, plan, scratch_),
          maxima_(AllocateFloats(pipe, kMaxCoreRows)),
          totals_(AllocateFloats(pipe, kMaxCoreRows)),
          newMaxima_(AllocateFloats(pipe, kMaxCoreRows)),
          newRounded_(AllocateFloats(pipe, kMaxCoreRows)),
          newTotals_(AllocateFloats(pipe, kMaxCoreRows)),
          decays_(AllocateFloats(pipe, kMaxStepsInFlight * kMaxCoreRows)),
          roundedTotals_(AllocateFloats(pipe, kMaxStepsInFlight * kMaxCoreRows)) {}

    __aicore__ __inline__ void Softmax(const Step& step) {
        const Range rows = HalfOf(step.resident);
        if (rows.Empty()) return;
        const int32_t count = rows.Size();
        const Floats rounded = roundedTotals_[step.taskSlot * kMaxCoreRows], decays = decays_[step.slot * kMaxCoreRows];
        if (step.first) Start(step, rows, rounded);
        if (!step.innerTile.Empty()) {
            SoftmaxOfBands(step, rows);
            AscendC::Sub(decays, maxima_, newMaxima_, count);
            AscendC::Exp(decays, decays, count);
            AscendC::Mul(totals_, totals_, decays, count);
            AscendC::Add(totals_, totals_, newTotals_, count);
            CopyFloats(maxima_, newMaxima_, count);
            if (hasValues) {
                AscendC::Mul(rounded, rounded, decays, count);
                AscendC::Add(rounded, rounded, newRounded_, count);
            }
        }
        if (!step.last) return;
        // Without values, lse will divide other scores, which an empty row must turn into zeros.
        FindLse(maxima_, totals_, scratch_, count, hasValues ? -kInfinity : kInfinity);
        if (hasValues) Invert(rounded, scratch_, count);
        io_.WriteEach(IsSplit(step) ? SplitOf(step, plan_.splitLse, plan_.splitLseStride) : plan_.lse, maxima_,
                      QueryRows(plan_.shape, step, rows));
    }

    __aicore__ __inline__ void Collect(const Step& step) {
        const Range rows = HalfOf(step.resident);
        if (!hasValues || rows.Empty()) return;
        const uint32_t channels = plan_.shape.valueDim, bandRows = RowIo::BandRows(channels);
        const Tile all = TileOf(rows.Size(), channels);
        if (step.innerTile.Empty()) AscendC::Duplicate(outputs_, 0.0f, all.Count());
        if (!step.first) ScaleOutputs(decays_[step.slot * kMaxCoreRows], all);
        const Matrix sums = SumsOf(plan_, step.slot, channels).From(rows.begin - step.resident.begin, 0);
        for (uint32_t row = 0; row < all.rows && !step.innerTile.Empty(); row += 2 * bandRows) {
            const Tile band = all.WithRows({row, Least(row + 2 * bandRows, all.rows)});
            io_.Fetch(sums, band);
            Floats sum = io_.in.template DeQue<float>();
            const Floats outputs = outputs_[row * all.pitch];
            step.first ? CopyFloats(outputs, sum, band.Count()) : AscendC::Add(outputs, outputs, sum, band.Count());
            io_.in.FreeTensor(sum);
        }
        if (!step.last) return;
        ScaleOutputs(roundedTotals_[step.taskSlot * kMaxCoreRows], all);
        for (int64_t row = rows.begin; row < rows.end; row += bandRows) {
            const Floats values = outputs_[(row - rows.begin) * all.pitch];
            const HeadRows band = QueryRows(plan_.shape, step, rows.Within({row, row + bandRows}));
            IsSplit(step) ? io_.Write(SplitOf(step, plan_.splitOut, plan_.splitOutStride), values, band, channels)
                          : WriteOut(io_, plan_, values, scratch_, band);
        }
    }

private:
    __aicore__ __inline__ bool IsSplit(const Task& task) const {
        return plan_.splitLse.type != kAbsent && !task.isWhole;
    }

    __aicore__ __inline__ static HeadTensor SplitOf(const Step& step, HeadTensor first, int64_t stride) {
        first.address += step.split * stride * sizeof(float);
        return first;
    }

    __aicore__ __inline__ void Start(const Step& step, const Range& rows, const Floats& rounded) {
        const int32_t count = rows.Size();
        if (plan_.sinks != 0 && step.split == 0) {
            io_.ReadSinks(totals_, plan_, step, rows);
        } else {
            AscendC::Duplicate(totals_, -kInfinity, count);
        }
        AscendC::Maxs(maxima_, totals_, kLowest, count);
        AscendC::Sub(totals_, totals_, maxima_, count);
        AscendC::Exp(totals_, totals_, count);
        if (hasValues) CopyFloats(rounded, totals_, count);
    }

    __aicore__ __inline__ void SoftmaxOfBands(const Step& step, const Range& rows) {
        const Tile all = TileOf(rows.Size(), step.innerTile.Size(), kRepeatFloats);
        const Matrix slot = ScoresOf(plan_, step.slot, all.cols).From(rows.begin - step.resident.begin, 0);
        const Visibility visibility = source_.VisibilityOf(step);
        const uint32_t fitting = Least(kBandFloats / all.pitch, kMaxBandRows);
        const uint32_t bandRows = Least(fitting, Greatest(fitting / kBlockFloats, 1u) * kBlockFloats);
        // The first turn only fetches.
        for (int64_t row = -int64_t{bandRows}; row < all.rows; row += bandRows) {
            const Range next = all.Rows().Within({row + bandRows, row + 2 * bandRows});
            if (!next.Empty()) io_.Fetch(slot, all.WithRows(next));
            if (row < 0) continue;
            const Tile band = all.WithRows(all.Rows().Within({row, row + bandRows}));
            Floats scores = io_.in.template DeQue<float>();
            logits_.ScaleAndCap(scores, band);
            logits_.MaskWithTail(scores, band, visibility, rows.begin + row, step.innerTile.begin);
            Fold<Arithmetic::kMax>(newMaxima_[row], scores, band);
            // A band that starts inside a block takes the rows before it along.
            const int32_t before = row % kBlockFloats, first = row - before;
            AscendC::Max(newMaxima_[first], newMaxima_[first], maxima_[first],
                         before + static_cast<int32_t>(band.rows));
            Spread(scratch_, newMaxima_[first], band);
            Subtract(scores, scratch_[before * kBlockFloats], band);
            AscendC::Exp(scores, scores, band.Count());
            Fold<Arithmetic::kAdd>(newTotals_[row], scores, band);
            if (hasValues) {
                io_.WriteRounded(WeightsOver(slot, plan_.q.type), scores, band);
                Fold<Arithmetic::kAdd>(newRounded_[row], scores, band);
            }
            io_.in.FreeTensor(scores);
        }
    }

    // With a block for every repeat, one instruction serves all rows. Spreading the rows' blocks again makes those.
    __aicore__ __inline__ void Subtract(const Floats& scores, const Floats& rowBlocks, const Tile& band) const {
        const uint32_t repeats = band.pitch / kRepeatFloats;
        if (repeats % kBlockFloats != 0 || band.rows < kBlockFloats)
            return Elementwise<Arithmetic::kSub>(Full(scores, band), Full(scores, band), PerRow(rowBlocks), band);
        const Floats repeatBlocks = scratch_[kMaxBandRows * kBlockFloats];
        for (uint32_t first = 0; first < repeats; first += kBlockFloats)
            AscendC::Brcb(repeatBlocks[first * kBlockFloats], rowBlocks, band.rows,
                          AscendC::BrcbRepeatParams(1, repeats));
        Repeat<Arithmetic::kSub>(scores, scores, repeatBlocks, kRepeatFloats, band.rows * repeats,
                                 AscendC::BinaryRepeatParams(1, 1, 0, 8, 8, 1));
    }

    // Reduces each row, tail included. While a row's repeats divide evenly, one instruction shortens all rows.
    template <Arithmetic op>
    __aicore__ __inline__ void Fold(const Floats& results, const Floats& scores, const Tile& band) const {
        uint32_t repeats = band.pitch / kRepeatFloats;
        const bool halves = repeats % 2 == 0;
        Floats rest = scores;
        if (repeats % kBlockFloats == 0) {
            ReduceBlocks<op>(rest = scratch_, scores, band.rows * repeats);
            repeats /= kBlockFloats;
            if (band.rows < kBlockFloats) {
                ReduceBlocks<op>(rowBlocks_, scratch_, band.rows * repeats);
                return ReduceRepeats<op>(results, rowBlocks_, repeats * kBlockFloats, band.rows, repeats);
            }
        }
        for (; repeats % 2 == 0; repeats /= 2, rest = scratch_) {
            Repeat<op>(scratch_, rest, rest[kRepeatFloats], kRepeatFloats, band.rows * repeats / 2,
                       AscendC::BinaryRepeatParams(1, 1, 1, 8, 16, 16));
        }
        const uint32_t restBlocks = 8 * repeats, foldedBlocks = halves ? restBlocks : 8;
        Floats folded = rest;
        for (uint32_t i = 1; i < repeats; ++i, folded = scratch_) {
            Repeat<op>(
                scratch_, rest[i * kRepeatFloats], folded, kRepeatFloats, band.rows,
                AscendC::BinaryRepeatParams(1, 1, 1, foldedBlocks, restBlocks, i == 1 ? restBlocks : foldedBlocks));
        }
        // Two reductions of blocks are quicker than one of repeats, unless the rows are few.
        if (band.rows < kBlockFloats) return ReduceRepeats<op>(results, folded, kRepeatFloats, band.rows, foldedBlocks);
        ReduceBlocks<op>(rowBlocks_, folded, band.rows, foldedBlocks);
        ReduceBlocks<op>(results, rowBlocks_, CeilDiv(band.rows, kBlockFloats));
    }

    __aicore__ __inline__ void ScaleOutputs(const Floats& factors, const Tile& all) const {
        Spread(scratch_, factors, all);
        Scale(outputs_, PerRow(scratch_), all);
    }

    const ForwardPlan& plan_;
    const Source& source_;
    Floats outputs_;
    RowIo io_;
    Floats scratch_;
    // Fold leaves a block for each row here.
    Floats rowBlocks_;
    Logits logits_;
    Floats maxima_;
    Floats totals_;
    // These belong to the current step.
    Floats newMaxima_;
    Floats newRounded_;
    Floats newTotals_;
    // Collect runs behind, so there are decays for each step in flight, and totals for each task.
    Floats decays_;
    Floats roundedTotals_;
};

}  // namespace mindspeed_ops
