// The vector cores' two stages of either pass of the backward in two passes.
//
//   Softmax    P = exp(S - lse);  dS = P (dP - delta), times the soft cap's derivative
//   Collect    after the last step, rounds what the cube has summed: scale dq, or scale dk and dv
#pragma once

#include "logits.h"
#include "row_io.h"

namespace mindspeed_ops {

// These are the statistics of a task's key head, from the first row of its sequence on.
__aicore__ __inline__ Matrix StatisticsOf(const BackwardPlan& plan, const Task& task) {
    return Matrix{At(plan.statistics), kStatisticsFloats, kFloat32}.From(
        (task.keyHead * plan.allQueries + task.sequence.firstToken) * plan.shape.group, 0);
}

template <typename Source>
class ScoreGradients {
    static constexpr bool kKeysResident = Source::kKeysResident;
    // A buffer of the queue has a band of S, one of dP, and their rows' statistics.
    static constexpr uint32_t kBandFloats = 8192;
    static constexpr uint32_t kProductsAt = kBandFloats + kBankSkewFloats;
    static constexpr uint32_t kStatisticsAt = kProductsAt + kBandFloats;
    static constexpr uint32_t kMaxBandRows = 64;

public:
    static constexpr bool kOnCube = false;

    __aicore__ __inline__ ScoreGradients(AscendC::TPipe& pipe, const BackwardPlan& plan, const Source& source)
        : plan_(plan),
          source_(source),
          io_(pipe, kStatisticsAt + kMaxBandRows * kStatisticsFloats),
          scratch_(AllocateFloats(pipe, Logits::kScratchFloats)),
          logits_(pipe, plan, scratch_) {}

    __aicore__ __inline__ void Softmax(const Step& step) {
        if (step.innerTile.Empty()) return;
        const Range all = kKeysResident ? step.innerTile : step.resident,
                    keys = kKeysResident ? step.resident : step.innerTile;
        const Range rows = HalfOf(all);
        const Tile shape = TileOf(0, keys.Size(), kRepeatFloats);
        const Matrix scoreSlot = ScoresOf(plan_, 2 * step.slot, shape.cols).From(-all.begin, 0);
        const Matrix productSlot = ScoresOf(plan_, 2 * step.slot + 1, shape.cols).From(-all.begin, 0);
        // With a soft cap, its derivative takes the second half of S's buffer.
        const uint32_t capacity = plan_.softcap > 0 ? kBandFloats / 2 : kBandFloats;
        const int64_t bandRows = Least(capacity / shape.pitch, kMaxBandRows);
        // The first turn only fetches.
        for (int64_t row = rows.begin - bandRows; row < rows.end && !rows.Empty(); row += bandRows) {
            const Range next = rows.Within({row + bandRows, row + 2 * bandRows});
            if (!next.Empty()) Fetch(step, scoreSlot, productSlot, shape.WithRows(next));
            if (row < rows.begin) continue;
            const Tile band = shape.WithRows(rows.Within({row, row + bandRows}));
            Floats scores = io_.in.template DeQue<float>();
            const Floats products = scores[kProductsAt], statistics = scores[kStatisticsAt];
            const Floats slopes = scores[kBandFloats / 2];
            logits_.ScaleAndCap(scores, band, &slopes);
            Mask(step, scores, band, keys.begin);
            Subtract(scores, statistics, band);
            AscendC::Exp(scores, scores, band.Count());
            if (kKeysResident) io_.Write(WeightsOver(scoreSlot, plan_.q.type), scores, band);
            Subtract(products, statistics[kBlockFloats], band);
            AscendC::Mul(products, products, scores, band.Count());
            if (plan_.softcap > 0) AscendC::Mul(products, products, slopes, band.Count());
            io_.Write(WeightsOver(productSlot, plan_.q.type), products, band);
            io_.in.FreeTensor(scores);
        }
    }

    __aicore__ __inline__ void Collect(const Step& step) {
        if (!step.last) return;
        const Range rows = HalfOf(step.resident);
        for (uint32_t operand = 0; operand < (kKeysResident ? 2 : 1); ++operand) {
            const uint32_t channels = operand == 0 ? plan_.shape.keyDim : plan_.shape.valueDim;
            const Matrix sums = SumsOf(plan_, 2 * step.taskSlot + operand, channels).From(-step.resident.begin, 0);
            const int64_t bandRows = RowIo::BandRows(channels);
            for (int64_t row = rows.begin; row < rows.end; row += bandRows) {
                const Tile band = TileOf(0, channels).WithRows(rows.Within({row, row + bandRows}));
                const Bytes raw = io_.in.template AllocTensor<uint8_t>();
                if (!step.innerTile.Empty()) sums.CopyIn(raw, band);
                io_.in.EnQue(raw);
                Floats sum = io_.in.template DeQue<float>();
                if (step.innerTile.Empty()) AscendC::Duplicate(sum, 0.0f, band.Count());
                if (operand == 0) AscendC::Muls(sum, sum, plan_.scale, band.Count());
                io_.Write(!kKeysResident ? plan_.dq
                          : operand == 0 ? plan_.dk
                                         : plan_.dv,
                          sum, kKeysResident ? KeyRows(step, band.Rows()) : QueryRows(plan_.shape, step, band.Rows()),
                          channels);
                io_.in.FreeTensor(sum);
            }
        }
    }

private:
    // The true rows at the start of a band's rows from `done` on.
    __aicore__ __inline__ Range RowsAt(const Step& step, const Tile& band, uint32_t done) const {
        const Range rest{band.row + done, band.row + band.rows};
        return kKeysResident ? source_.Piece(step, rest) : rest;
    }

    __aicore__ __inline__ void Fetch(const Step& step, const Matrix& scores, const Matrix& products, const Tile& band) {
        const Bytes raw = io_.in.template AllocTensor<uint8_t>();
        scores.CopyIn(raw, band);
        products.CopyIn(raw[kProductsAt * sizeof(float)], band);
        for (uint32_t done = 0; done < band.rows;) {
            const Range rows = RowsAt(step, band, done);
            StatisticsOf(plan_, step)
                .CopyIn(raw[(kStatisticsAt + done * kStatisticsFloats) * sizeof(float)],
                        TileOf(0, kStatisticsFloats).WithRows(rows));
            done += rows.Size();
        }
        io_.in.EnQue(raw);
    }

    __aicore__ __inline__ void Mask(const Step& step, const Floats& scores, const Tile& band, int64_t firstKey) {
        const Visibility visibility = source_.VisibilityOf(step);
        for (uint32_t done = 0; done < band.rows;) {
            const Range rows = RowsAt(step, band, done);
            logits_.Mask(scores[done * band.pitch], band.WithRows(rows), visibility, rows.begin, firstKey);
            done += rows.Size();
        }
    }

    __aicore__ __inline__ static void Subtract(const Floats& data, const Floats& statistic, const Tile& band) {
        Elementwise<Arithmetic::kSub>(Full(data, band), Full(data, band), {statistic, kStatisticsFloats, 0}, band);
    }

    const BackwardPlan& plan_;
    const Source& source_;
    RowIo io_;
    Floats scratch_;
    Logits logits_;
};

}  // namespace mindspeed_ops
