// What the norm's forward and backward share: the inputs, the weights of one strip of columns, and two working tiles.
#pragma once

#include "../common/broadcast.h"
#include "../common/stream.h"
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
          x_(AllocateTile(pipe, tiling.tile)),
          other_(AllocateTile(pipe, tiling.tile)),
          dotScratch_(AllocateFloats(pipe, RowDotScratchFloats(tiling.tile))),
          dots_(AllocateFloats(pipe, tiling.tile.rows)),
          rstd_(AllocateFloats(pipe, tiling.tile.rows)),
          rstdBlocks_(AllocateFloats(pipe, RoundUp(tiling.tile.rows, 8) * kBlockFloats)) {
        if (weightIn_.Present()) weight_ = AllocateFloats(pipe, tiling.tile.pitch);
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

    const NormTiling& t_;
    const Range rows_;
    const Matrix weightIn_;
    const Matrix biasIn_;
    TileReader xIn_;
    TileReader residualIn_;
    TileReader gateIn_;
    const Floats x_;
    const Floats other_;
    const Floats dotScratch_;
    const Floats dots_;
    const Floats rstd_;
    const Floats rstdBlocks_;
    Floats weight_;
    Floats bias_;
};

}  // namespace mindspeed_ops
