// Rotates adjacent pairs of each head's rotary channels in place, on the vector cores. With a token's c and s for a
// pair:
//
//   (x0, x1) <- (x0 * c - x1 * s, x1 * c + x0 * s)
//
// No other channel is read or written. `kept`, if it is wanted, gets the rotary channels as they were.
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

extern "C" __global__ __aicore__ void mindspeed_rope(GM_ADDR x, GM_ADDR cos, GM_ADDR sin, GM_ADDR xOut, GM_ADDR kept,
                                                     GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RopeTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::RopeForward kernel(pipe, plan, x, cos, sin, xOut, kept);
    kernel.Run();
}
