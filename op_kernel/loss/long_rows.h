// The statistics of long rows, one at a time and in strips. Each strip gets its own m and s, and the row's are
// max(m) and sum(s * exp(m - max(m))).
//
// For the LM head it also writes a row's gradient, while the row is still in the L2 cache. Its strips take turns with
// those that measure the next row, so that the traffic to HBM never pauses.
#pragma once

#include "batch.h"

namespace mindspeed_ops {

class LongRows : public LossBatch {
public:
    // Each 64 KiB has banks of its own. In this order, each step of a fold writes to another 64 KiB than it reads.
    __aicore__ __inline__ LongRows(AscendC::TPipe& pipe, const CrossEntropyTiling& plan, GM_ADDR logits, GM_ADDR labels,
                                   GM_ADDR dlogits)
        : LossBatch(pipe, plan, labels),
          maxima_(AllocateFloats(pipe, kRepeatFloats)),
          sums_(AllocateFloats(pipe, kRepeatFloats)),
          values_(AllocateFloats(pipe, plan.tile.pitch)),
          quarter_(AllocateFloats(pipe, plan.tile.pitch / 4)),
          logitsIn_(pipe, {logits, plan.classes, plan.logitsType}, plan.tile),
          logitsAgain_(pipe, {logits, plan.classes, plan.gradientType == kAbsent ? kAbsent : plan.logitsType},
                       plan.tile),
          half_(AllocateFloats(pipe, plan.tile.pitch / 2)),
          dlogitsOut_(pipe, {dlogits, plan.classes, plan.gradientType}, plan.tile) {}

    __aicore__ __inline__ void Read(const Range& rows, int64_t firstOfBatch) {
        logitsIn_.Start(rows, Classes());
        logitsAgain_.Start(rows, Classes());
        float maximum = 0, sum = 0;
        for (int64_t row = rows.begin; row < rows.end + dlogitsOut_.Present(); ++row) {
            const uint32_t slot = row - firstOfBatch;
            strips_ = 0;
            for (TileWalk walk(plan_.tile, {row, row + 1}, Classes()); !walk.Done(); walk.Advance()) {
                const Tile strip = walk.Current();
                if (row < rows.end) Measure(NextStrip(strip), slot);
                if (dlogitsOut_.Present() && row > rows.begin)
                    Differentiate(strip.WithRows({row - 1, row}), maximum, sum);
            }
            if (row == rows.end) break;
            JoinStrips();
            maximum = maxima_.GetValue(0);
            sum = sums_.GetValue(0);
            Record(slot, maximum, sum);
        }
    }

    __aicore__ __inline__ void Skip(const Range& rows) {
        if (dlogitsOut_.Present()) PutZeros(dlogitsOut_, values_, TileWalk(plan_.tile, rows, Classes()));
    }

private:
    __aicore__ __inline__ Range Classes() const { return {0, plan_.classes}; }

    // Fills values_ up to a whole fold with -inf.
    __aicore__ __inline__ Tile NextStrip(Tile strip) {
        const uint32_t padded = RoundUp(strip.cols, kFoldFloats);
        if (padded > strip.cols) {
            AscendC::Duplicate(values_[padded - kFoldFloats].ReinterpretCast<int32_t>(), int32_t{kMinusInfinityBits},
                               kFoldFloats);
        }
        strip.pitch = strip.cols;
        logitsIn_.Next(values_, strip);
        strip.pitch = padded;
        return strip;
    }

    __aicore__ __inline__ void Measure(const Tile& strip, uint32_t slot) {
        if (strips_ == kRepeatFloats) JoinStrips();
        Reduce<Arithmetic::kMax>(maxima_[strips_], strip);
        Pick(values_, strip, slot);
        ExpBelow(values_, maxima_.GetValue(strips_), strip.Count());
        Reduce<Arithmetic::kAdd>(sums_[strips_++], strip);
    }

    // Neighbouring repeats lie in different bank groups, so they are the ones to join.
    template <Arithmetic op>
    __aicore__ __inline__ void Reduce(const Floats& result, const Tile& strip) {
        const AscendC::BinaryRepeatParams pairs(1, 1, 1, 8, 16, 16), ontoFirst(1, 1, 1, 0, 8, 0);
        const uint32_t repeats = strip.pitch / kRepeatFloats;
        Repeat<op>(half_, values_, values_[kRepeatFloats], kRepeatFloats, repeats / 2, pairs);
        Repeat<op>(quarter_, half_, half_[kRepeatFloats], kRepeatFloats, repeats / 4, pairs);
        Repeat<op>(half_, quarter_, quarter_[kRepeatFloats], kRepeatFloats, repeats / 8, pairs);
        Repeat<op>(quarter_, half_, half_[kRepeatFloats], kRepeatFloats, repeats / 16, pairs);
        Repeat<op>(quarter_, quarter_[kRepeatFloats], quarter_, kRepeatFloats, repeats / 16 - 1, ontoFirst);
        ReduceRepeats<op>(result, quarter_, kRepeatFloats, 1, 8);
    }

    // Leaves the statistics of all the strips so far as those of the first.
    __aicore__ __inline__ void JoinStrips() {
        const int32_t count = static_cast<int32_t>(strips_);
        ReduceRepeats<Arithmetic::kMax>(half_, maxima_, strips_, 1, 8);
        const float maximum = half_.GetValue(0);
        ExpBelow(maxima_, maximum, count);
        AscendC::Mul(half_, sums_, maxima_, count);
        ReduceRepeats<Arithmetic::kAdd>(sums_, half_, strips_, 1, 8);
        maxima_.SetValue(0, maximum);
        strips_ = 1;
    }

    __aicore__ __inline__ void Differentiate(Tile strip, float maximum, float sum) {
        strip.pitch = strip.cols;
        logitsAgain_.Next(values_, strip);
        ExpBelow(values_, maximum, strip.Count());
        AscendC::Muls(values_, values_, plan_.gradientScale / sum, strip.Count());
        const int32_t place = labels.PlaceIn(strip, 0);
        if (place >= 0) values_.SetValue(place, values_.GetValue(place) - plan_.gradientScale);
        dlogitsOut_.Put(values_, strip);
    }

    // A scalar, unlike a broadcast block, shares no bank group with the data.
    __aicore__ __inline__ static void ExpBelow(const Floats& data, float maximum, int32_t count) {
        AscendC::Adds(data, data, -Greatest(maximum, kLowestLogit), count);
        AscendC::Exp(data, data, count);
    }

    static constexpr int32_t kMinusInfinityBits = -0x800000;

    // For each strip of the row.
    const Floats maxima_, sums_;
    const Floats values_;
    const Floats quarter_;
    TileReader logitsIn_;
    TileReader logitsAgain_;
    const Floats half_;
    TileWriter dlogitsOut_;
    uint32_t strips_ = 0;
};

}  // namespace mindspeed_ops
