// What the norm's forward and backward share: the inputs, the weights of one strip of columns, and the working tiles.
#pragma once

#include "../common/vector/broadcast.h"
#include "../common/vector/stream.h"
#include "tiling.h"

namespace mindspeed_ops {

struct NormInputs {
    GM_ADDR x;
    GM_ADDR residual;
    GM_ADDR gate;
    GM_ADDR weight;
    GM_ADDR bias;
};

class NormBase {
protected:
    __aicore__ __inline__ NormBase(AscendC::TPipe& pipe, const NormTiling& tiling, const NormInputs& in)
        : t_(tiling),
          rows_(CoreSlice(tiling.rows)),
          weightIn_{in.weight, tiling.cols, tiling.weightType},
          biasIn_{in.bias, tiling.cols, tiling.biasType},
          xIn_(pipe, {in.x, tiling.cols, tiling.xType}, tiling.tile),
          residualIn_(pipe, {in.residual, tiling.cols, tiling.residualType}, tiling.tile),
          gateIn_(pipe, {in.gate, tiling.cols, tiling.gateType}, tiling.tile),
          dots_(AllocateFloats(pipe, tiling.tile.rows)),
          rstd_(AllocateFloats(pipe, tiling.tile.rows)),
          rstdBlocks_(AllocateBlocks(pipe)) {
        if (weightIn_.Present()) weight_ = AllocateFloats(pipe, tiling.tile.pitch);
    }

    // A block for each row of a tile.
    __aicore__ __inline__ Floats AllocateBlocks(AscendC::TPipe& pipe) const {
        return AllocateFloats(pipe, RoundUp(t_.tile.rows, 8) * kBlockFloats);
    }

    // The next buffer starts in the same bank group as this one.
    __aicore__ __inline__ Floats AllocateUnskewedTile(AscendC::TPipe& pipe) const {
        return AllocateFloats(pipe, RoundUp(t_.tile.rows * t_.tile.pitch, 2 * kBankSkewFloats));
    }

    // Call this after the streams are allocated. x_ meets other_ and denominator_ without a bank conflict if it
    // starts in the other half of the bank groups, and in another 64 KiB. So it comes last, after a skew.
    __aicore__ __inline__ void AllocateTiles(AscendC::TPipe& pipe, uint32_t floatsBetween = 0) {
        other_ = AllocateUnskewedTile(pipe);
        if (gateIn_.Present()) denominator_ = AllocateUnskewedTile(pipe);
        const uint32_t gap = RoundUp(floatsBetween + RowDotScratchFloats(t_.tile), 2 * kBankSkewFloats);
        between_ = AllocateFloats(pipe, gap + kBankSkewFloats);
        dotScratch_ = between_[floatsBetween];
        x_ = AllocateUnskewedTile(pipe);
    }

    __aicore__ __inline__ Range Strip(int64_t col) const { return {col, Least<int64_t>(col + t_.tile.cols, t_.cols)}; }

    // Row `row` of a matrix, cut to a strip.
    __aicore__ __inline__ Tile StripRow(int64_t row, const Range& strip) const {
        return {row, strip.begin, 1, static_cast<uint32_t>(strip.Size()), t_.tile.pitch};
    }

    __aicore__ __inline__ void LoadParameter(const Floats& dst, const Matrix& src, const Range& strip) {
        if (src.Present()) Load(dst, src, StripRow(0, strip), other_);
    }

    __aicore__ __inline__ void StartSum(const Range& rows, const Range& cols) {
        xIn_.Start(rows, cols);
        residualIn_.Start(rows, cols);
    }

    // x_ = x + residual. Overwrites other_.
    __aicore__ __inline__ void NextSum(const Tile& tile) {
        xIn_.Next(x_, tile);
        if (!residualIn_.Present()) return;
        residualIn_.Next(other_, tile);
        AscendC::Add(x_, x_, other_, tile.Count());
    }

    // dots[row] = a[row] . x_[row], with the bits of RowDots. For many short rows, summing blocks twice is much faster
    // than summing whole repeats. Overwrites `blocks`.
    __aicore__ __inline__ void DotWithX(const Floats& dots, const Floats& a, const Floats& blocks, const Tile& tile) {
        if (tile.pitch > kNarrowCols) return RowDots(dots, a, x_, dotScratch_, tile);
        const uint32_t lanes = Least(kRepeatFloats, tile.cols), rowBlocks = Full(a, tile).RowBlocks();
        const int32_t rows = static_cast<int32_t>(tile.rows), whole = kRepeatFloats;
        const AscendC::BinaryRepeatParams down(1, 1, 1, 8, rowBlocks, rowBlocks);
        if (lanes < kRepeatFloats) AscendC::Duplicate(dotScratch_, 0.0f, rows * whole);
        Repeat<Arithmetic::kMul>(dotScratch_, a, x_, lanes, tile.rows, down);
        for (uint32_t col = lanes; col < tile.cols; col += kRepeatFloats) {
            Repeat<Arithmetic::kMulAdd>(dotScratch_, a[col], x_[col], Least(kRepeatFloats, tile.cols - col), tile.rows,
                                        down);
        }
        AscendC::BlockReduceSum(blocks, dotScratch_, rows, whole, 1, 1, 8);
        AscendC::BlockReduceSum(dots, blocks, (rows + 7) / 8, whole, 1, 1, 8);
    }

    const NormTiling& t_;
    const Range rows_;
    const Matrix weightIn_;
    const Matrix biasIn_;
    TileReader xIn_;
    TileReader residualIn_;
    TileReader gateIn_;
    const Floats dots_;
    const Floats rstd_;
    const Floats rstdBlocks_;
    Floats weight_;
    Floats bias_;
    Floats other_;
    // This is the denominator of the gate's sigmoid.
    Floats denominator_;
    Floats between_;
    Floats dotScratch_;
    Floats x_;
};

}  // namespace mindspeed_ops
