// Turns adjacent pairs of each head's rotary channels in place, on the vector cores. With a token's c and s for a pair:
//
//   (x0, x1) <- (x0 * c - x1 * s, x1 * c + x0 * s)
//
// No other channel is read or written. `kept`, if it is wanted, gets the rotary channels as they were.
#pragma once

#include "rope.h"

namespace mindspeed_ops {

class RopeForward : RopeBase {
public:
    __aicore__ __inline__ RopeForward(AscendC::TPipe& pipe, const RopeTiling& tiling, GM_ADDR x, GM_ADDR cos,
                                      GM_ADDR sin, GM_ADDR xOut, GM_ADDR kept)
        : RopeBase(pipe, tiling, cos, sin, 1.0f),
          xIn_(pipe, {x, tiling.width, tiling.xType}, tiling.tile),
          xOut_(pipe, {xOut, tiling.width, tiling.xType}, tiling.tile),
          keptOut_(pipe, {kept, tiling.tile.cols, tiling.keptType}, tiling.tile) {}

    __aicore__ __inline__ void Run() {
        for (TileWalk bands(t_.table, tokens_, pairs_); !bands.Done(); bands.Advance()) {
            const Tile band = bands.Current();
            xIn_.Start(RowsOf(band), rotary_);
            LoadTables(band);
            for (TileWalk walk(t_.tile, RowsOf(band), rotary_); !walk.Done(); walk.Advance()) {
                const Tile tile = walk.Current();
                xIn_.Next(values_, tile);
                if (keptOut_.Present()) keptOut_.Put(values_, {tile.row, 0, tile.rows, tile.cols, tile.pitch});
                SwapPairs(tile);
                Rotate(tile, band);
                xOut_.Put(values_, tile);
            }
        }
    }

private:
    TileReader xIn_;
    TileWriter xOut_;
    TileWriter keptOut_;
};

}  // namespace mindspeed_ops
