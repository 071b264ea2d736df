// The vector cores' three stages of the backward in one pass. Each core takes half of the rows of every tile.
//
//   Prepare    lse and delta, for the cube to subtract or to stay in UB
//   Softmax    P = exp(S - lse);  dS = P (dP - delta), times the soft cap's derivative
//   Collect    scales and rounds the dq that the cube has summed, and the dk and dv of a whole strip
#pragma once

#include "../logits.h"
#include "../statistics.h"
#include "key_sums.h"
#include "steps.h"

namespace mindspeed_ops {

class OnePassVector {
    static_assert(kTileSide == kVectorsPerCube * kRepeatFloats, "the statistics of half a tile are one repeat");

public:
    static constexpr bool kOnCube = false;

    __aicore__ __inline__ OnePassVector(AscendC::TPipe& pipe, const BackwardPlan& plan, const OnePassPlan& pass)
        : plan_(plan),
          pass_(pass),
          weights_(AllocateFloats(pipe, kHalfTileFloats + kBankSkewFloats)),
          products_(AllocateFloats(pipe, kHalfTileFloats)),
          io_(pipe, kHalfTileFloats),
          scratch_(AllocateFloats(pipe, kRepeatFloats * kRepeatFloats)),
          logits_(pipe, plan, scratch_),
          statistics_(AllocateFloats(pipe, 2 * 2 * kMaxTilesAcross * kRepeatFloats)),
          laterParts_(AllocateFloats(pipe, kStatisticParts * kBlockFloats)) {
        if (!pass.subtractsOnCube) return;
        for (uint32_t part = 1; part < kStatisticParts; ++part) {
            AscendC::Duplicate(laterParts_[part * kBlockFloats], -1.0f, kBlockFloats);
            AscendC::Duplicate(laterParts_[part * kBlockFloats], 0.0f, part);
        }
        const uint32_t operand = VectorIndex();
        AscendC::Duplicate(scratch_, 0.0f, kTileSide * kStatisticsFloats);
        AscendC::Duplicate(scratch_[operand * kBlockFloats], -1.0f, uint64_t{kStatisticParts}, kTileSide, 1, 2);
        io_.Write(SelectorOf(pass, operand), scratch_, TileOf(kTileSide, kStatisticsFloats));
    }

    __aicore__ __inline__ void Prepare(const OnePassStep& step) {
        const RowStatistics statistics{plan_, io_, weights_, products_, scratch_};
        for (uint32_t rowTile = 0; rowTile < CountTiles(step.resident); ++rowTile) {
            const Range rows = HalfOf(step.Rows(rowTile));
            if (rows.Empty()) continue;
            const Floats lse = Statistic(step, rowTile, 0), deltas = Statistic(step, rowTile, 1);
            statistics.Find(lse, deltas, step, rows, RowsInHalfTile(plan_.shape.valueDim));
            if (pass_.subtractsOnCube) WriteParts(step, rows, lse, deltas);
        }
    }

    __aicore__ __inline__ void Softmax(const OnePassStep& step) {
        for (uint32_t keyTile = 0; keyTile < CountTiles(step.innerTile); ++keyTile) {
            ClearFreshSums(step, step.Keys(keyTile));
            for (uint32_t rowTile = 0; rowTile < kMaxTilesAcross; ++rowTile) {
                if (step.Sees(rowTile, keyTile)) SoftmaxOfTile(step, rowTile, keyTile);
            }
        }
    }

    __aicore__ __inline__ void Collect(const OnePassStep& step) {
        const uint32_t channels = plan_.shape.keyDim;
        const Matrix sums = SumsOf(plan_, step.taskSlot, channels).From(-step.resident.begin, 0);
        const int64_t bandRows = RowsInHalfTile(channels);
        for (uint32_t rowTile = 0; rowTile < CountTiles(step.resident); ++rowTile) {
            const Range rows = HalfOf(step.Rows(rowTile));
            for (int64_t row = rows.begin; row < rows.end; row += bandRows) {
                const Tile band = TileOf(0, channels).WithRows(rows.Within({row, row + bandRows}));
                if (step.seen[rowTile].Empty()) {
                    AscendC::Duplicate(weights_, 0.0f, band.Count());
                } else {
                    io_.Fetch(sums, band);
                    Floats sum = io_.in.DeQue<float>();
                    AscendC::Muls(weights_, sum, plan_.scale, band.Count());
                    io_.in.FreeTensor(sum);
                }
                const HeadRows place = QueryRows(plan_.shape, step, band.Rows());
                if (pass_.firstKey > 0) {
                    io_.Read(products_, plan_.dq, place, channels);
                    AscendC::Add(weights_, weights_, products_, band.Count());
                }
                io_.Write(plan_.dq, weights_, place, channels);
            }
        }
        if (!step.finishesStrip) return;
        const KeyTerm term{KeysSeen(plan_.shape, pass_, step.sequence, {0, step.resident.end}), BlockIndex(), true};
        SumKeyTerms(io_, weights_, plan_, pass_, step, HalfOf(PanelOf(pass_, step.sequence)), &term, 1);
    }

private:
    // This is lse for operand 0, and delta for operand 1.
    __aicore__ __inline__ Floats Statistic(const OnePassStep& step, uint32_t rowTile, uint32_t operand) const {
        return statistics_[((step.taskSlot * kMaxTilesAcross + rowTile) * 2 + operand) * kRepeatFloats];
    }

    // Each turn takes from a block's later lanes what rounding keeps of them, and the last rounding is the write's.
    __aicore__ __inline__ void WriteParts(const OnePassStep& step, const Range& rows, const Floats& lse,
                                          const Floats& deltas) {
        const Tile tile = TileOf(RoundUp(rows.Size(), kBlockFloats), kStatisticsFloats);
        const Matrix parts = StatisticPartsOf(pass_, step.taskSlot).From(-step.resident.begin, 0);
        const Bytes raw = scratch_.ReinterpretCast<uint8_t>();
        AscendC::Muls(lse, lse, 1 / plan_.scale, kRepeatFloats);
        SpreadStatistics(weights_, lse, deltas, rows.Size());
        for (uint32_t part = 1; part < kStatisticParts; ++part) {
            parts.FromFloats(raw, weights_, tile);
            parts.ToFloats(products_, raw, tile);
            Repeat<Arithmetic::kMulAdd>(weights_, products_, laterParts_[part * kBlockFloats], kRepeatFloats,
                                        tile.Count() / kRepeatFloats, AscendC::BinaryRepeatParams(1, 1, 0, 8, 8, 0));
        }
        io_.Write(parts, weights_, tile.WithRows(rows));
    }

    // The cube adds to a tile of dk and dv if any of it is written, so the rest of that tile must start as zeros.
    __aicore__ __inline__ void ClearFreshSums(const OnePassStep& step, const Range& keys) {
        if (step.freshKeys <= keys.begin || step.freshKeys >= keys.end) return;
        const uint32_t operand = VectorIndex();
        const Matrix sums = KeySumsOf(plan_.shape, pass_, step, BlockIndex(), step.startsStrip, operand);
        const int64_t bandRows = RowIo::BandRows(sums.width);
        AscendC::Duplicate(weights_, 0.0f, RowIo::kOutFloats);
        for (int64_t key = step.freshKeys; key < keys.end; key += bandRows)
            io_.Write(sums, weights_, TileOf(0, sums.width).WithRows(keys.Within({key, key + bandRows})));
    }

    __aicore__ __inline__ void SoftmaxOfTile(const OnePassStep& step, uint32_t rowTile, uint32_t keyTile) {
        const Range all = step.Rows(rowTile), rows = HalfOf(all), keys = step.Keys(keyTile);
        if (rows.Empty()) return;
        const Tile band =
            TileOf(0, keys.Size(), kRepeatFloats).WithRows({rows.begin - all.begin, rows.end - all.begin});
        const ScoreTile scores(plan_, pass_, step, rowTile, keyTile, 0),
            products(plan_, pass_, step, rowTile, keyTile, 1);
        io_.Read(weights_, scores.scores, band);
        logits_.ScaleAndCap(weights_, band, &products_);
        logits_.Mask(weights_, band, Visibility::Of(plan_.shape, step.sequence), rows.begin, keys.begin);
        Subtract(weights_, Statistic(step, rowTile, 0), band);
        AscendC::Exp(weights_, weights_, band.Count());
        io_.Write(scores.weights, weights_, band);
        if (plan_.softcap > 0) AscendC::Mul(weights_, weights_, products_, band.Count());
        io_.Read(products_, products.scores, band);
        Subtract(products_, Statistic(step, rowTile, 1), band);
        AscendC::Mul(products_, products_, weights_, band.Count());
        io_.Write(products.weights, products_, band);
    }

    __aicore__ __inline__ void Subtract(const Floats& data, const Floats& statistic, const Tile& band) const {
        if (pass_.subtractsOnCube) return;
        Spread(scratch_, statistic, band);
        Elementwise<Arithmetic::kSub>(Full(data, band), Full(data, band), PerRow(scratch_), band);
    }

    const BackwardPlan& plan_;
    const OnePassPlan& pass_;
    Floats weights_;
    Floats products_;
    RowIo io_;
    Floats scratch_;
    Logits logits_;
    Floats statistics_;
    // Block i is -1 from lane i on, and 0 before it.
    Floats laterParts_;
};

}  // namespace mindspeed_ops
