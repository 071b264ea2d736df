// For each row z of the scaled and capped logits [tokens, classes] that counts, with m = max(z) and s = sum(exp(z -
// m)):
//
//   loss = (m - z[label]) + ln(s),    counted = 1,    stats = (m, s)
//   dz   = exp(z - m) * (g / s), less g at the label        if it is wanted, for a constant g
//
// A row that does not count is not read, and its loss, `counted` and dz are zero. Each vector core takes a slice of the
// rows. For a share of the classes, `losses` gets z[label], or zero if another share has it: see MindspeedLossMerge.
#include "batch.h"

namespace mindspeed_ops {

// The statistics of long rows, one at a time and in strips. Each strip gets its own m and s, and the row's are
// max(m) and sum(s * exp(m - max(m))).
//
// For the LM head it also writes a row's gradient, while the row is still in the L2 cache. Its strips take turns with
// those that measure the next row, so that the traffic to HBM never pauses.
class LongRows : public LossBatch {
public:
    // Each 64 KiB has banks of its own. In this order, each step of a fold writes to another 64 KiB than it reads.
    __aicore__ __inline__ LongRows(AscendC::TPipe& pipe, const RowsTiling& plan, float gradientScale, GM_ADDR logits,
                                   GM_ADDR labels, GM_ADDR dlogits)
        : LossBatch(pipe, plan, labels),
          maxima_(AllocateFloats(pipe, kRepeatFloats)),
          sums_(AllocateFloats(pipe, kRepeatFloats)),
          values_(AllocateFloats(pipe, plan.tile.pitch)),
          quarter_(AllocateFloats(pipe, plan.tile.pitch / 4)),
          logitsIn_(pipe, plan, plan.form, logits, nullptr, &cap_),
          logitsAgain_(pipe, plan, plan.gradientType == kAbsent ? LogitsForm{} : plan.form, logits, nullptr, &cap_),
          half_(AllocateFloats(pipe, plan.tile.pitch / 2)),
          dlogitsOut_(pipe, plan, dlogits),
          cap_(pipe, CapShape(plan, plan.form.softcap != 0)),
          g_(gradientScale * plan.form.scale) {}

    __aicore__ __inline__ void Read(const Range& rows, int64_t firstOfBatch) {
        logitsIn_.Start(rows);
        logitsAgain_.Start(rows);
        float maximum = 0, sum = 0;
        for (int64_t row = rows.begin; row < rows.end + dlogitsOut_.Present(); ++row) {
            const uint32_t slot = row - firstOfBatch;
            strips_ = 0;
            for (TileWalk walk = StripsOf(plan_, row); !walk.Done(); walk.Advance()) {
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
        if (dlogitsOut_.Present()) dlogitsOut_.PutZeros(values_, rows);
    }

private:
    // Fills values_ up to a whole fold with -inf.
    __aicore__ __inline__ Tile NextStrip(Tile strip) {
        const uint32_t padded = RoundUp(strip.cols, kFoldFloats);
        if (padded > strip.cols) AscendC::Duplicate(values_[padded - kFoldFloats], float{kMinusInfinity}, kFoldFloats);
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
        AscendC::Muls(values_, values_, g_ / sum, strip.Count());
        const int32_t place = labels.PlaceIn(strip, 0);
        if (place >= 0) values_.SetValue(place, values_.GetValue(place) - g_);
        logitsAgain_.TimesSlope(values_, strip);
        dlogitsOut_.Put(values_, strip);
    }

    // A scalar, unlike a broadcast block, shares no bank group with the data.
    __aicore__ __inline__ static void ExpBelow(const Floats& data, float maximum, int32_t count) {
        AscendC::Adds(data, data, -Greatest(maximum, kLowestLogit), count);
        AscendC::Exp(data, data, count);
    }

    // These have a value for each strip of the row.
    const Floats maxima_, sums_;
    const Floats values_;
    const Floats quarter_;
    LogitsReader logitsIn_;
    LogitsReader logitsAgain_;
    const Floats half_;
    GradientWriter dlogitsOut_;
    const SoftCap cap_;
    const float g_;
    uint32_t strips_ = 0;
};

// The statistics of rows that fit a tile whole, many at a time.
class ShortRows : public LossBatch {
public:
    __aicore__ __inline__ ShortRows(AscendC::TPipe& pipe, const RowsTiling& plan, GM_ADDR logits, GM_ADDR labels)
        : LossBatch(pipe, plan, labels),
          values_(AllocateTile(pipe, plan.tile)),
          logitsIn_(pipe, plan, plan.form, logits, nullptr, &cap_),
          scratch_(AllocateFloats(pipe, plan.tile.rows * kRepeatFloats + kHalfRowFloats)),
          blocks_(AllocateFloats(pipe, kBatchRows * kBlockFloats)),
          maxima_(AllocateFloats(pipe, kBatchRows)),
          sums_(AllocateFloats(pipe, kBatchRows)),
          cap_(pipe, CapShape(plan, plan.form.softcap != 0)) {}

    __aicore__ __inline__ void Read(const Range& rows, int64_t firstOfBatch) {
        logitsIn_.Start(rows);
        for (TileWalk walk(plan_.tile, rows, {0, plan_.classes}); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            const uint32_t slot = tile.row - firstOfBatch;
            logitsIn_.Next(values_, tile);
            Pick(values_, tile, slot);
            ReduceRows<Arithmetic::kMax>(maxima_, values_, scratch_, tile);
            AscendC::Maxs(maxima_, maxima_, float{kLowestLogit}, static_cast<int32_t>(tile.rows));
            Spread(blocks_, maxima_, tile);
            ExpBelow(values_, blocks_, tile);
            ReduceRows<Arithmetic::kAdd>(sums_, values_, scratch_, tile);
            // The scalar unit moves these, since a vector's destination must start on a block.
            for (uint32_t row = 0; row < tile.rows; ++row)
                Record(slot + row, maxima_.GetValue(row), sums_.GetValue(row));
        }
    }

    __aicore__ __inline__ void Skip(const Range&) {}

private:
    const Floats values_;
    LogitsReader logitsIn_;
    const Floats scratch_;
    // These have a value for each row of the tile.
    const Floats blocks_, maxima_, sums_;
    const SoftCap cap_;
};

template <typename Rows>
__aicore__ __inline__ void MeasureRows(Rows& rows, const RowsTiling& plan, GM_ADDR losses, GM_ADDR counted,
                                       GM_ADDR stats) {
    for (TileWalk walk = Batches(plan.rows, 2); !walk.Done(); walk.Advance()) {
        const Tile batch = walk.Current();
        rows.Begin();
        for (RunWalk run(rows.labels, RowsOf(batch)); run.Next();)
            run.Counts() ? rows.Read(run.Rows(), batch.col) : rows.Skip(run.Rows());
        rows.End(batch, losses, counted, stats);
    }
}

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_cross_entropy(GM_ADDR logits, GM_ADDR labels, GM_ADDR losses,
                                                              GM_ADDR counted, GM_ADDR stats, GM_ADDR dlogits,
                                                              GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::CrossEntropyTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    if (plan.isLong) {
        LongRows rows(pipe, plan.logits, plan.gradientScale, logits, labels, dlogits);
        MeasureRows(rows, plan.logits, losses, counted, stats);
    } else {
        ShortRows rows(pipe, plan.logits, logits, labels);
        MeasureRows(rows, plan.logits, losses, counted, stats);
    }
}
