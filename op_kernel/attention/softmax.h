// The vector cores' two stages of the forward: an online softmax. For each row, with m its maximum so far:
//
//   Softmax    m' = max(m, max S);  P = exp(S - m');  l = exp(m - m') l + sum P
//   Collect    O = exp(m - m') O + P v, and after the last step out = O / l
//
// Each core takes half of the rows, and keeps their O in UB. A sink is where m and l start.
#pragma once

#include "logits.h"

namespace mindspeed_ops {

// lse = m + ln l, or `ifEmpty` for a row with no keys. l becomes 1 / l. Takes 3 * kMaxCoreRows floats of scratch.
__aicore__ __inline__ void Normalize(const Floats& maxima, const Floats& totals, const Floats& scratch, int32_t rows,
                                     float ifEmpty) {
    const Floats other = scratch[kMaxCoreRows];
    const Bits isEmpty = other[kMaxCoreRows].ReinterpretCast<uint8_t>();
    Where(isEmpty, totals, AscendC::CMPMODE::EQ, 0.0f, rows);
    // The largest term is exp(0), so this changes no other row.
    AscendC::Maxs(totals, totals, 1.0f, rows);
    AscendC::Ln(scratch, totals, rows);
    AscendC::Add(maxima, maxima, scratch, rows);
    AscendC::Duplicate(other, ifEmpty, rows);
    AscendC::Select(maxima, isEmpty, other, maxima, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE,
                    static_cast<uint32_t>(rows));
    AscendC::Duplicate(other, 1.0f, rows);
    AscendC::Div(totals, other, totals, rows);
}

// Without values it only finds lse.
template <typename Source, bool hasValues = true>
class OnlineSoftmax {
    static constexpr uint32_t kBandFloats = 8192;
    static_assert(kBandFloats / kMaxInnerTile == kBlockFloats, "a band's statistics are whole blocks, or half of one");

public:
    static constexpr bool kOnCube = false;

    // The scores, the outputs and the rest each have a third of UB, and so banks of their own.
    __aicore__ __inline__ OnlineSoftmax(AscendC::TPipe& pipe, const AttentionPlan& plan, const Source& source)
        : plan_(plan),
          source_(source),
          outputs_(AllocateFloats(pipe, kAttentionSumFloats / kVectorsPerCube)),
          io_(pipe, kBandFloats),
          scratch_(AllocateFloats(pipe, kBandFloats / 2)),
          logits_(pipe, plan, scratch_),
          maxima_(AllocateFloats(pipe, kMaxCoreRows)),
          newMaxima_(AllocateFloats(pipe, kMaxCoreRows)),
          newTotals_(AllocateFloats(pipe, kMaxCoreRows)),
          decays_(AllocateFloats(pipe, kMaxStepsInFlight * kMaxCoreRows)),
          totals_(AllocateFloats(pipe, kMaxStepsInFlight * kMaxCoreRows)) {}

    __aicore__ __inline__ void Softmax(const Step& step) {
        const Range rows = HalfOf(step.resident);
        if (rows.Empty()) return;
        const int32_t count = rows.Size();
        const Floats totals = totals_[step.taskSlot * kMaxCoreRows], decays = decays_[step.slot * kMaxCoreRows];
        if (step.first) Start(step, rows, totals);
        if (!step.innerTile.Empty()) {
            SoftmaxOfBands(step, rows);
            AscendC::Sub(decays, maxima_, newMaxima_, count);
            AscendC::Exp(decays, decays, count);
            AscendC::Mul(totals, totals, decays, count);
            AscendC::Add(totals, totals, newTotals_, count);
            CopyFloats(maxima_, newMaxima_, count);
        }
        if (!step.last) return;
        Normalize(maxima_, totals, scratch_, count, IsSplit(step) ? -kInfinity : kInfinity);
        io_.WriteEach(ResultOf(step, plan_.lse, plan_.splitLse, plan_.splitLseStride), maxima_,
                      QueryRows(plan_.shape, step, rows));
    }

    __aicore__ __inline__ void Collect(const Step& step) {
        const Range rows = HalfOf(step.resident);
        if (!hasValues || rows.Empty()) return;
        const uint32_t channels = plan_.shape.valueDim, bandRows = RowIo::BandRows(channels);
        const Tile all = TileOf(rows.Size(), channels);
        if (step.first) {
            AscendC::Duplicate(outputs_, 0.0f, all.Count());
        } else {
            ScaleOutputs(decays_[step.slot * kMaxCoreRows], all);
        }
        const Matrix sums = SumsOf(plan_, step.slot, channels).From(rows.begin - step.resident.begin, 0);
        for (uint32_t row = 0; row < all.rows && !step.innerTile.Empty(); row += 2 * bandRows) {
            const Tile band = all.WithRows({row, Least(row + 2 * bandRows, all.rows)});
            io_.Fetch(sums, band);
            Floats sum = io_.in.template DeQue<float>();
            AscendC::Add(outputs_[row * all.pitch], outputs_[row * all.pitch], sum, band.Count());
            io_.in.FreeTensor(sum);
        }
        if (!step.last) return;
        ScaleOutputs(totals_[step.taskSlot * kMaxCoreRows], all);
        const HeadTensor out = ResultOf(step, plan_.out, plan_.splitOut, plan_.splitOutStride);
        for (int64_t row = rows.begin; row < rows.end; row += bandRows) {
            io_.Write(out, outputs_[(row - rows.begin) * all.pitch],
                      QueryRows(plan_.shape, step, rows.Within({row, row + bandRows})), channels);
        }
    }

private:
    __aicore__ __inline__ bool IsSplit(const Task& task) const {
        return plan_.splitLse.type != kAbsent && !task.isWhole;
    }

    __aicore__ __inline__ HeadTensor ResultOf(const Step& step, const HeadTensor& whole, const HeadTensor& split,
                                              int64_t stride) const {
        HeadTensor result = IsSplit(step) ? split : whole;
        result.address += step.split * stride * sizeof(float);
        return result;
    }

    __aicore__ __inline__ void Start(const Step& step, const Range& rows, const Floats& totals) {
        const int32_t count = rows.Size();
        if (plan_.sinks != 0 && step.split == 0) {
            io_.ReadSinks(totals, plan_, step, rows);
        } else {
            AscendC::Duplicate(totals, -kInfinity, count);
        }
        AscendC::Maxs(maxima_, totals, kLowest, count);
        AscendC::Sub(totals, totals, maxima_, count);
        AscendC::Exp(totals, totals, count);
    }

    __aicore__ __inline__ void SoftmaxOfBands(const Step& step, const Range& rows) {
        const Tile all = TileOf(rows.Size(), step.innerTile.Size(), kRepeatFloats);
        const Matrix slot = ScoresOf(plan_, step.slot, all.cols).From(rows.begin - step.resident.begin, 0);
        const Visibility visibility = source_.VisibilityOf(step);
        const uint32_t fitting = kBandFloats / all.pitch;
        const uint32_t bandRows = Least(fitting, Greatest(fitting / kBlockFloats, 1u) * kBlockFloats);
        // The first turn only fetches.
        for (int64_t row = -int64_t{bandRows}; row < all.rows; row += bandRows) {
            const Range next = all.Rows().Within({row + bandRows, row + 2 * bandRows});
            if (!next.Empty()) io_.Fetch(slot, all.WithRows(next));
            if (row < 0) continue;
            const Tile band = all.WithRows(all.Rows().Within({row, row + bandRows}));
            Floats scores = io_.in.template DeQue<float>();
            logits_.ScaleAndCap(scores, band);
            logits_.Mask(scores, band, visibility, rows.begin + row, step.innerTile.begin);
            logits_.MaskTail(scores, band);
            Fold<Arithmetic::kMax>(newMaxima_[row], scores, band);
            // A band that starts inside a block takes the rows before it along.
            const int32_t before = row % kBlockFloats, first = row - before;
            AscendC::Max(newMaxima_[first], newMaxima_[first], maxima_[first],
                         before + static_cast<int32_t>(band.rows));
            Spread(scratch_, newMaxima_[first], band);
            ExpBelow(scores, scratch_[before * kBlockFloats], band);
            if (hasValues) io_.Write(WeightsOver(slot, plan_.q.type), scores, band);
            Fold<Arithmetic::kAdd>(newTotals_[row], scores, band);
            io_.in.FreeTensor(scores);
        }
    }

    // Reduces each row, tail included. While a row has an even number of repeats, one instruction halves all rows.
    template <Arithmetic op>
    __aicore__ __inline__ void Fold(const Floats& results, const Floats& scores, const Tile& band) const {
        uint32_t repeats = band.pitch / kRepeatFloats;
        const bool halves = repeats % 2 == 0;
        Floats rest = scores;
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
        ReduceRepeats<op>(results, folded, kRepeatFloats, band.rows, foldedBlocks);
    }

    __aicore__ __inline__ void ScaleOutputs(const Floats& factors, const Tile& all) const {
        Spread(scratch_, factors, all);
        Scale(outputs_, PerRow(scratch_), all);
    }

    const AttentionPlan& plan_;
    const Source& source_;
    Floats outputs_;
    RowIo io_;
    Floats scratch_;
    Logits logits_;
    Floats maxima_;
    // These belong to the current step.
    Floats newMaxima_;
    Floats newTotals_;
    // Collect runs behind, so there are decays for each step in flight, and totals for each task.
    Floats decays_;
    Floats totals_;
};

}  // namespace mindspeed_ops
