// The vector cores' side of the kernels that gather listed rows, but for each kernel's maths.
//
// Each of the two gathers half of a step's rows, and then works on half of the heads, in bands that fit a tile.
#pragma once

#include "../../common/vector/ping_pong.h"
#include "lanes.h"
#include "steps.h"

namespace mindspeed_ops::dsa {

constexpr uint32_t kOwnHeads = kMaxHeads / kVectorsPerCube;

class GatherVector {
public:
    __aicore__ __inline__ GatherVector(AscendC::TPipe& pipe, const GatherPlan& given)
        : plan(given),
          heads(EvenSlice(given.heads, VectorIndex(), kVectorsPerCube)),
          io(pipe),
          tile(AllocateFloats(pipe, TileIo::kElements + kBankSkewFloats)),
          other(AllocateFloats(pipe, TileIo::kElements + kBankSkewFloats)),
          list(pipe, given.lists, kMaxStepRows),
          folded_(AllocateFloats(pipe, TileIo::kElements / kBlockFloats)),
          scratch_(AllocateFloats(pipe, kBlockFloats * kRepeatFloats)),
          blocks_(AllocateFloats(pipe, kOwnHeads * kBlockFloats)),
          staging_(pipe, kGatherBytes) {}

    // Maths has Begin(step) for a query's first step, Weigh(step) for each, and Finish(step) for its last.
    template <typename Maths>
    __aicore__ __inline__ void Run(Maths& maths) {
        StepWalk gathered(plan), weighed(plan), summed(plan);
        for (uint32_t turn = 0;; ++turn) {
            if (gathered.Next()) {
                Gather(gathered.Current());
                CrossCoreFlag{kRowsReady}.SetAfterWrites();
            }
            if (turn >= 1 && weighed.Next()) {
                if (weighed.Current().index == 0) maths.Begin(weighed.Current());
                CrossCoreFlag{kScoresReady}.Wait();
                maths.Weigh(weighed.Current());
                CrossCoreFlag{kWeightsReady}.SetAfterWrites();
            }
            if (turn < 2) continue;
            if (!summed.Next()) break;
            CrossCoreFlag{kSumsReady}.Wait();
            if (summed.Current().IsLast()) maths.Finish(summed.Current());
        }
    }

    // Bands of this core's heads, which count from its first.
    __aicore__ __inline__ TileWalk Bands(uint32_t cols) const { return TileIo::Bands({0, heads.Size()}, cols); }
    __aicore__ __inline__ Matrix Own(const Matrix& allHeads) const { return allHeads.From(heads.begin, 0); }

    __aicore__ __inline__ Matrix Own(uint64_t address, int64_t query, int64_t width) const {
        return Own(HeadsOf(plan, address, query, width, plan.type));
    }

    // A tensor [queries, heads] has a row of values for this core's heads.
    __aicore__ __inline__ void ReadHeads(const Floats& dst, uint64_t address, int64_t query, FloatType type) {
        if (!heads.Empty()) io.Read(dst, Own(HeadsOf(plan, address, query, 1, type)), RowOf(heads.Size()));
    }

    __aicore__ __inline__ void WriteHeads(uint64_t address, int64_t query, FloatType type, const Floats& src) {
        if (!heads.Empty()) io.Write(Own(HeadsOf(plan, address, query, 1, type)), src, RowOf(heads.Size()));
    }

    // Spreads the band's part of one value for each head. It lasts until the next call.
    __aicore__ __inline__ Floats BlocksOf(const Floats& values, const Tile& band) const {
        const uint32_t before = band.row % kBlockFloats;
        Spread(blocks_, values[band.row - before], band.WithRows({0, before + band.rows}));
        return blocks_[before * kBlockFloats];
    }

    // Reduces each row of a band of a step's columns to its head's value.
    template <Arithmetic op>
    __aicore__ __inline__ void ReduceHeads(const Floats& values, const Floats& data, const Tile& band) const {
        const int32_t repeats = band.Count() / kRepeatFloats, lanes = kRepeatFloats;
        if constexpr (op == Arithmetic::kAdd) {
            AscendC::BlockReduceSum(folded_, data, repeats, lanes, 1, 1, 8);
        } else {
            AscendC::BlockReduceMax(folded_, data, repeats, lanes, 1, 1, 8);
        }
        const uint32_t cols = band.cols / kBlockFloats;
        ReduceRows<op>(values[band.row], folded_, scratch_, {0, 0, band.rows, cols, cols});
    }

    // Call this before Logits.
    __aicore__ __inline__ void ReadPadding(const Step& step) {
        if (step.HasPadding()) list.Read(step.query, step.first, step.rows);
    }

    // tile = scale * S, and -inf in the padded slots.
    __aicore__ __inline__ void Logits(const Step& step, const Tile& band, float scale) {
        AscendC::Muls(tile, io.Borrow(Own(ScoresOf(plan, step)), band), scale, band.Count());
        io.Return();
        for (uint32_t row = 0; step.HasPadding() && row < band.rows; ++row)
            KeepOr(tile[row * band.pitch], list.listed, kMinusInfinity, band.cols);
    }

    __aicore__ __inline__ void RoundQueryGradient(const Step& step) {
        for (TileWalk walk = Bands(plan.dim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io.Write(Own(plan.dq, step.query, plan.dim), io.Borrow(Own(SumsOf(plan, step)), band), band);
            io.Return();
        }
    }

    const GatherPlan& plan;
    const Range heads;
    TileIo io;
    const Floats tile;
    const Floats other;
    ListReader list;

private:
    __aicore__ __inline__ int32_t KeyAt(uint32_t row, uint32_t count) const {
        return row < count ? list.keys.ReinterpretCast<int32_t>().GetValue(row) : -1;
    }

    // One copy takes any rows that rise in equal strides, so a window of keys moves at once, and so does padding.
    __aicore__ __inline__ void Gather(const Step& step) {
        const uint32_t count = step.rows / kVectorsPerCube, first = VectorIndex() * count;
        list.Read(step.query, step.first + first, count);
        KeepOr(list.keys, list.listed, -1.0f, count);
        ToIntegers(list.keys, list.keys, count);
        const Tile shape = RowOf(plan.dim);
        const uint32_t batch = kGatherBytes / 2 / shape.pitch;
        const int32_t mostStride = kMaxMatrixCols / plan.dim;
        int32_t key = KeyAt(0, count);
        for (uint32_t begin = 0; begin < count; begin += batch) {
            const uint32_t end = Least(begin + batch, count);
            for (uint32_t row = begin, run; row < end; row += run) {
                int32_t next = KeyAt(row + (run = 1), count);
                const int32_t stride = next - key;
                const bool joins = key < 0 ? stride == 0 : stride > 0 && stride <= mostStride;
                for (int32_t last = key; joins && row + run < end && next == last + stride; last += stride)
                    next = KeyAt(row + ++run, count);
                const Matrix rows{key < 0 ? At(plan.lists.zeros) : At(plan.kv) + int64_t{2} * key * plan.dim,
                                  key >= 0 && run > 1 ? int64_t{stride} * plan.dim : plan.dim, plan.type};
                rows.CopyIn(staging_.Filling()[2 * (row - begin) * shape.pitch], shape.WithRows({0, run}));
                key = next;
            }
            RowsOf(plan, step).CopyOut(staging_.Swap(), shape.WithRows({first + begin, first + end}));
        }
    }

    Floats folded_;
    Floats scratch_;
    Floats blocks_;
    PingPong staging_;
};

}  // namespace mindspeed_ops::dsa
