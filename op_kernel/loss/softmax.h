// The softmax of one long row, taken in strips, for the log-probabilities and the divergences.
#pragma once

#include "logits.h"

namespace mindspeed_ops {

// The exponential of this is zero. It stands in for -inf wherever that would be multiplied by its probability.
constexpr float kNoProbability = -200.0f;

// The scalar unit has no exponential and no logarithm, so it borrows a lane of the vector unit.
class ScalarMath {
public:
    __aicore__ __inline__ explicit ScalarMath(AscendC::TPipe& pipe) : lane_(AllocateFloats(pipe, kRepeatFloats)) {}

    __aicore__ __inline__ float Exp(float x) const {
        AscendC::Duplicate(lane_, x, 1);
        AscendC::Exp(lane_, lane_, 1);
        return lane_.GetValue(0);
    }

    // Near zero it is 2 * atanh(x / (2 + x)), whose series is within 3e-8 of it.
    __aicore__ __inline__ float Log1p(float x) const {
        if (x > -0.25f && x < 0.25f) {
            const float s = x / (2 + x), square = s * s;
            return 2 * s * (1 + square * (1.0f / 3 + square * (1.0f / 5 + square * (1.0f / 7))));
        }
        AscendC::Duplicate(lane_, 1 + x, 1);
        AscendC::Ln(lane_, lane_, 1);
        return lane_.GetValue(0);
    }

private:
    const Floats lane_;
};

// Reduces a strip of any length to a scalar, along a tree in which each node joins a block of eight.
class StripReducer {
public:
    __aicore__ __inline__ explicit StripReducer(AscendC::TPipe& pipe) : nodes_(AllocateFloats(pipe, kReducerFloats)) {}

    __aicore__ __inline__ float Sum(const Floats& values, uint32_t count) {
        Climb<Arithmetic::kAdd>(values, count);
        ReduceRepeats<Arithmetic::kAdd>(Level(depth_ + 1), Level(depth_), counts_[depth_], 1, 8);
        return Level(depth_ + 1).GetValue(0);
    }

    __aicore__ __inline__ float Max(const Floats& values, uint32_t count) {
        Climb<Arithmetic::kMax>(values, count);
        AscendC::WholeReduceMax(Level(depth_ + 1), Level(depth_), static_cast<int32_t>(counts_[depth_]), 1, 1, 1, 8,
                                AscendC::ReduceOrder::ORDER_VALUE_INDEX);
        return Level(depth_ + 1).GetValue(0);
    }

    // The first place of the maximum that Max has just found. It goes down the tree that is still there.
    __aicore__ __inline__ uint32_t PlaceOf(float maximum) const {
        uint32_t place = Level(depth_ + 1).ReinterpretCast<uint32_t>().GetValue(1);
        for (uint32_t level = depth_; level-- > 0;) {
            place *= kBlockFloats;
            const uint32_t last = Least(place + kBlockFloats, counts_[level]) - 1;
            while (place < last && Level(level).GetValue(place) != maximum) ++place;
        }
        return place;
    }

private:
    static constexpr uint32_t kMaxDepth = 3;

    // Level 0 is the strip itself, and each later one has an eighth of the room of the one before it.
    __aicore__ __inline__ Floats Level(uint32_t level) const {
        if (level == 0) return leaves_;
        return nodes_[level == 1 ? 0 : level == 2 ? 2048 : level == 3 ? 2048 + 256 : 2048 + 256 + 32];
    }

    template <Arithmetic op>
    __aicore__ __inline__ void Climb(const Floats& values, uint32_t count) {
        leaves_ = values;
        for (depth_ = 0; (counts_[depth_] = count) > kRepeatFloats; ++depth_) {
            const uint32_t repeats = count / kRepeatFloats, tail = count % kRepeatFloats;
            const Floats from = Level(depth_), to = Level(depth_ + 1);
            JoinBlocks<op>(to, from, repeats, kRepeatFloats);
            if (tail > 0) JoinBlocks<op>(to[repeats * kBlockFloats], from[repeats * kRepeatFloats], 1, tail);
            count = (count + kBlockFloats - 1) / kBlockFloats;
        }
    }

    template <Arithmetic op>
    __aicore__ __inline__ static void JoinBlocks(const Floats& to, const Floats& from, int32_t repeats, int32_t lanes) {
        if constexpr (op == Arithmetic::kAdd) {
            AscendC::BlockReduceSum(to, from, repeats, lanes, 1, 1, 8);
        } else {
            AscendC::BlockReduceMax(to, from, repeats, lanes, 1, 1, 8);
        }
    }

    const Floats nodes_;
    Floats leaves_;
    uint32_t counts_[kMaxDepth + 1];
    uint32_t depth_ = 0;
};

// The moments of some of a row's classes, as tiling.h describes them.
struct Moments {
    float max;
    float top;
    float rest;
    float squares;
    float weighted;
    float total;

    __aicore__ __inline__ static Moments In(const Floats& record) {
        return {record.GetValue(kShareMax),     record.GetValue(kShareTop),      record.GetValue(kShareRest),
                record.GetValue(kShareSquares), record.GetValue(kShareWeighted), record.GetValue(kShareTotal)};
    }

    __aicore__ __inline__ void WriteTo(const Floats& record) const {
        record.SetValue(kShareMax, max);
        record.SetValue(kShareTop, top);
        record.SetValue(kShareRest, rest);
        record.SetValue(kShareSquares, squares);
        record.SetValue(kShareWeighted, weighted);
        record.SetValue(kShareTotal, total);
    }

    // Another class takes the top, with a logit that is no lower, and the one that had it joins the rest.
    __aicore__ __inline__ void GiveWayTo(float higher, float itsClass, const ScalarMath& math) {
        const float gap = max - higher > kNoProbability ? max - higher : kNoProbability, factor = math.Exp(gap);
        weighted = factor * (weighted + gap * (1 + rest));
        rest = factor * (1 + rest);
        squares = factor * factor * (1 + squares);
        max = higher;
        top = itsClass;
    }

    // `later` has higher classes, so it loses a tie.
    __aicore__ __inline__ void Join(Moments later, const ScalarMath& math) {
        later.max > max ? GiveWayTo(later.max, later.top, math) : later.GiveWayTo(max, top, math);
        rest += later.rest;
        squares += later.squares;
        weighted += later.weighted;
        total += later.total;
    }
};

// A row's statistics in global memory, as the forward has left them.
struct RowSoftmax {
    float max;
    float rest;
    float logSum;
    float expected;
    // The column of the lowest class at the maximum. It lies outside this share if another has that class.
    int64_t topCol;

    __aicore__ __inline__ static RowSoftmax In(GM_ADDR stats, int64_t row, const RowsTiling& plan) {
        const int64_t first = row * kStatistics;
        return {ReadScalar(stats, first + kRowMax), ReadScalar(stats, first + kRowRest),
                ReadScalar(stats, first + kRowLogSum), ReadScalar(stats, first + kRowExpected),
                static_cast<int32_t>(ReadScalar(stats, first + kRowTop)) - plan.firstClass};
    }

    // 1 - p of the top class, which would cancel if it were taken from p.
    __aicore__ __inline__ float Miss() const { return rest / (1 + rest); }
};

// The place of a column in a strip, or -1 if another strip has it.
__aicore__ __inline__ int32_t PlaceIn(const Tile& strip, int64_t col) {
    return col >= strip.col && col < strip.col + strip.cols ? static_cast<int32_t>(col - strip.col) : -1;
}

// The labels of one row that lie in this share, chained by strip, so that a strip need not look at them all.
class LabelsByStrip {
public:
    static constexpr int32_t kNone = -1;

    __aicore__ __inline__ LabelsByStrip(const Labels& labels, const RowsTiling& plan, int64_t row)
        : stripCols_(plan.tile.cols) {
        for (int16_t& first : firsts_) first = kNone;
        for (int64_t pick = plan.picks - 1; pick >= 0; --pick) {
            const int64_t col = labels.ClassOf(row, pick) - plan.firstClass;
            if (col < 0 || col >= plan.classes) continue;
            cols_[pick] = static_cast<int32_t>(col);
            nexts_[pick] = firsts_[ChainOf(col)];
            firsts_[ChainOf(col)] = static_cast<int16_t>(pick);
        }
    }

    // These give the strip's labels in their order, by their index in the row, and then kNone.
    __aicore__ __inline__ int32_t First(const Tile& strip) const { return From(firsts_[ChainOf(strip.col)], strip); }
    __aicore__ __inline__ int32_t After(int32_t pick, const Tile& strip) const { return From(nexts_[pick], strip); }

    __aicore__ __inline__ int32_t PlaceOf(int32_t pick, const Tile& strip) const { return PlaceIn(strip, cols_[pick]); }

private:
    static constexpr uint32_t kChains = 32;

    __aicore__ __inline__ uint32_t ChainOf(int64_t col) const {
        return static_cast<uint32_t>(col) / stripCols_ % kChains;
    }

    __aicore__ __inline__ int32_t From(int32_t pick, const Tile& strip) const {
        while (pick != kNone && PlaceOf(pick, strip) < 0) pick = nexts_[pick];
        return pick;
    }

    uint32_t stripCols_;
    int32_t cols_[kMaxLabels];
    int16_t nexts_[kMaxLabels];
    int16_t firsts_[kChains];
};

// Writes a few floats for each row, as a row of a matrix.
class RecordWriter {
public:
    __aicore__ __inline__ RecordWriter(AscendC::TPipe& pipe, GM_ADDR data, uint32_t floats)
        : shape_{1, floats, RoundUp(Greatest(floats, 1u), kRepeatFloats), 2},
          out_(pipe, {data, floats, floats > 0 ? kFloat32 : kAbsent}, shape_),
          values(AllocateFloats(pipe, shape_.pitch)) {}

    __aicore__ __inline__ void Clear() const { AscendC::Duplicate(values, 0.0f, static_cast<int32_t>(shape_.pitch)); }

    __aicore__ __inline__ void Put(int64_t row) {
        if (out_.Present()) out_.Put(values, {row, 0, 1, shape_.cols, shape_.pitch});
    }

    __aicore__ __inline__ void PutZeros(const Range& rows) {
        Clear();
        for (int64_t row = rows.begin; row < rows.end; ++row) Put(row);
    }

private:
    const TileShape shape_;
    TileWriter out_;

public:
    const Floats values;
};

}  // namespace mindspeed_ops
