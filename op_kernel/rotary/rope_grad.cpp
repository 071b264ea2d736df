// The rotary's backward, on the vector cores. For a pair's gradient (g0, g1), and its input (x0, x1) in `kept`:
//
//   dx = (g0 * c + g1 * s, g1 * c - g0 * s)
//   dc = the sum over the heads of g0 * x0 + g1 * x1
//   ds = the sum over the heads of g1 * x0 - g0 * x1
//
// The other channels of dy pass to dx as bytes. A core takes whole tokens, so no sum crosses cores.
#include "../common/vector/ping_pong.h"
#include "rope.h"

namespace mindspeed_ops {

struct RopeGradients {
    GM_ADDR dx;
    GM_ADDR dcos;
    GM_ADDR dsin;
};

class RopeBackward : RopeBase {
public:
    __aicore__ __inline__ RopeBackward(AscendC::TPipe& pipe, const RopeTiling& tiling, GM_ADDR dy, GM_ADDR cos,
                                       GM_ADDR sin, GM_ADDR kept, const RopeGradients& out)
        : RopeBase(pipe, tiling, cos, sin, -1.0f),
          dy_{dy, tiling.width, tiling.xType},
          dx_{out.dx, tiling.width, tiling.xType},
          pingPong_(pipe, tiling.rest.rows * tiling.rest.pitch * dy_.ElementBytes()),
          dyIn_(pipe, dy_, tiling.tile),
          keptIn_(pipe, {kept, tiling.tile.cols, tiling.keptType}, tiling.tile),
          dxOut_(pipe, dx_, tiling.tile),
          dcosOut_(pipe, TableGradient(out.dcos), tiling.table),
          dsinOut_(pipe, TableGradient(out.dsin), tiling.table) {
        if (!keptIn_.Present()) return;
        kept_ = AllocateTile(pipe, tiling.tile);
        straight_ = AllocateFloats(pipe, bandFloats_);
        crossed_ = AllocateFloats(pipe, bandFloats_);
        everyOther_ = ShuffleOffsets<Shuffle::kEveryOther>(pipe, bandFloats_ / 2);
    }

    __aicore__ __inline__ void Run() {
        for (TileWalk bands(t_.table, tokens_, pairs_); !bands.Done(); bands.Advance()) RunBand(bands.Current());
    }

private:
    __aicore__ __inline__ Matrix TableGradient(GM_ADDR data) const {
        return {data, t_.table.cols, t_.keptType == kAbsent ? kAbsent : t_.tableType};
    }

    __aicore__ __inline__ void RunBand(const Tile& band) {
        const Range rows = RowsOf(band);
        dyIn_.Start(rows, rotary_);
        keptIn_.Start(rows, {0, t_.tile.cols});
        LoadTables(band);
        if (keptIn_.Present()) {
            AscendC::Duplicate(straight_, 0.0f, 2 * band.Count());
            AscendC::Duplicate(crossed_, 0.0f, 2 * band.Count());
        }
        for (TileWalk walk(t_.tile, rows, rotary_); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            PassOtherChannels(tile.Rows());
            dyIn_.Next(values_, tile);
            if (keptIn_.Present()) {
                keptIn_.Next(kept_, tile);
                AscendC::Mul(swapped_, values_, kept_, tile.Count());
                SumHeads(straight_, swapped_, tile, band);
            }
            SwapPairs(tile);
            if (keptIn_.Present()) {
                AscendC::Mul(kept_, kept_, swapped_, tile.Count());
                SumHeads(crossed_, kept_, tile, band);
            }
            Rotate(tile, band);
            dxOut_.Put(values_, tile);
        }
        if (keptIn_.Present()) PutTableGradients(band);
    }

    __aicore__ __inline__ void PassOtherChannels(const Range& rows) {
        for (TileWalk walk(t_.rest, rows, {0, t_.first}); !walk.Done(); walk.Advance()) {
            dy_.CopyIn(pingPong_.Filling(), walk.Current());
            dx_.CopyOut(pingPong_.Swap(), walk.Current());
        }
    }

    __aicore__ __inline__ void SumHeads(const Floats& sums, const Floats& products, const Tile& tile,
                                        const Tile& band) {
        for (int64_t row = tile.row; row < tile.Rows().end;) {
            const Part part = PartAt(row, tile, band);
            const Operand sum = TableOf(sums, part);
            Elementwise<Arithmetic::kAdd>(sum, Full(products[part.inTile], tile), sum, part.tile);
            row += part.tile.rows;
        }
    }

    __aicore__ __inline__ void PutTableGradients(const Tile& band) {
        const Floats even = halves_;
        const Floats odd = halves_[bandFloats_ / 2];
        SplitPairs(even, odd, straight_, band);
        AscendC::Add(even, even, odd, band.Count());
        dcosOut_.Put(even, band);
        SplitPairs(even, odd, crossed_, band);
        AscendC::Sub(even, even, odd, band.Count());
        dsinOut_.Put(even, band);
    }

    __aicore__ __inline__ void SplitPairs(const Floats& even, const Floats& odd, const Floats& pairs,
                                          const Tile& band) {
        AscendC::Gather(even, pairs, everyOther_, 0, static_cast<uint32_t>(band.Count()));
        AscendC::Gather(odd, pairs, everyOther_, sizeof(float), static_cast<uint32_t>(band.Count()));
    }

    const Matrix dy_;
    const Matrix dx_;
    PingPong pingPong_;
    TileReader dyIn_;
    TileReader keptIn_;
    TileWriter dxOut_;
    TileWriter dcosOut_;
    TileWriter dsinOut_;
    Floats kept_;
    // For each token, these hold the sums over its heads of (g0 * x0, g1 * x1) and of (g1 * x0, g0 * x1).
    Floats straight_;
    Floats crossed_;
    AscendC::LocalTensor<uint32_t> everyOther_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_rope_grad(GM_ADDR dy, GM_ADDR cos, GM_ADDR sin, GM_ADDR kept,
                                                          GM_ADDR dx, GM_ADDR dcos, GM_ADDR dsin, GM_ADDR workspace,
                                                          GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RopeTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::RopeBackward kernel(pipe, plan, dy, cos, sin, kept, {dx, dcos, dsin});
    kernel.Run();
}
