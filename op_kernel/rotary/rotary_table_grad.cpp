// The gradients of apply_rotary's tables. For a channel c with the partner p, where sign is -1 for the first of a pair:
//
//   dcos[c] = the sum over the heads of dy[c] * x[c]
//   dsin[c] = the sum over the heads of dy[c] * x[p] * sign[c]
//
// Each vector core takes whole tokens, so no sum crosses cores.
#include "../common/vector/stream.h"
#include "heads.h"

namespace mindspeed_ops {

class RotaryTableGrad : RotaryHeads {
public:
    __aicore__ __inline__ RotaryTableGrad(AscendC::TPipe& pipe, const RotaryTiling& tiling, GM_ADDR x, GM_ADDR dy,
                                          GM_ADDR dcos, GM_ADDR dsin)
        : RotaryHeads(pipe, tiling),
          x_(x),
          dy_(dy),
          tileBytes_(tileShape_.rows * tiling.pitch * Matrix{x, 0, tiling.xType}.ElementBytes()),
          dcosOut_(pipe, {dcos, tiling.rotary, tiling.tableType}, tableShape_),
          dsinOut_(pipe, {dsin, tiling.rotary, tiling.tableType}, tableShape_),
          dcos_(AllocateTile(pipe, tableShape_)),
          dsin_(AllocateTile(pipe, tableShape_)),
          products_(AllocateTile(pipe, tileShape_)) {
        pipe.InitBuffer(in_, 2, 2 * tileBytes_);
        if (t_.xType == kFloat32) return;
        wideX_ = AllocateTile(pipe, tileShape_);
        wideDy_ = AllocateTile(pipe, tileShape_);
    }

    __aicore__ __inline__ void Run() {
        for (LaneWalk batches(t_.batches, t_.length); !batches.Done(); batches.Advance()) {
            const Range slice = batches.Slice();
            for (int64_t token = slice.begin; token < slice.end; token += t_.tileTokens) {
                RunTokens(batches.Lane(), slice.Within({token, token + t_.tileTokens}));
            }
        }
    }

private:
    __aicore__ __inline__ void RunTokens(int64_t batch, const Range& tokens) {
        const Tile table = TableRows(TileAt(batch, tokens, 0));
        AscendC::Duplicate(dcos_, 0.0f, table.Count());
        AscendC::Duplicate(dsin_, 0.0f, table.Count());
        for (int64_t head = 0; head < t_.heads; head += t_.tileHeads) AddTile(TileAt(batch, tokens, head));
        Scale(dsin_, EachRow(signs_), table);
        dcosOut_.Put(dcos_, table);
        dsinOut_.Put(dsin_, table);
    }

    __aicore__ __inline__ void AddTile(const HeadTile& tile) {
        Tile rows = DenseRows(tile);
        Bytes in = in_.AllocTensor<uint8_t>();
        CopyHeadsIn(in, x_, t_.x, tile);
        CopyHeadsIn(in[tileBytes_], dy_, t_.dy, tile);
        in_.EnQue(in);
        in = in_.DeQue<uint8_t>();
        const Floats x = AsFloats(in, t_.xType, wideX_, rows), dy = AsFloats(in[tileBytes_], t_.xType, wideDy_, rows);
        AscendC::Mul(products_, dy, x, rows.Count());
        SumHeads(dcos_, tile);
        const Floats partners = Partners(x, rows);
        rows.cols = PartneredChannels();
        for (uint32_t col = 0; col < t_.rotary; col += rows.cols) {
            Elementwise<Arithmetic::kMul>(Full(products_[col], rows), Full(dy[col], rows),
                                          Full(col == 0 ? partners : x, rows), rows);
        }
        in_.FreeTensor(in);
        SumHeads(dsin_, tile);
    }

    __aicore__ __inline__ void SumHeads(const Floats& sums, const HeadTile& tile) const {
        for (uint32_t token = 0; token < tile.tokens; ++token) {
            AccumulateRows(sums[token * t_.pitch], products_[token * tile.heads * t_.pitch],
                           {0, 0, tile.heads, t_.rotary, t_.pitch});
        }
    }

    GM_ADDR x_;
    GM_ADDR dy_;
    const uint32_t tileBytes_;
    TileWriter dcosOut_;
    TileWriter dsinOut_;
    const Floats dcos_;
    const Floats dsin_;
    const Floats products_;
    Floats wideX_;
    Floats wideDy_;
    // A tile of x, and then one of dy.
    AscendC::TQue<AscendC::TPosition::VECIN, 1> in_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_rotary_table_grad(GM_ADDR x, GM_ADDR dy, GM_ADDR dcos, GM_ADDR dsin,
                                                                  GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RotaryTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::RotaryTableGrad kernel(pipe, plan, x, dy, dcos, dsin);
    kernel.Run();
}
