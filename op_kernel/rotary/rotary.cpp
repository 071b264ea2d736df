// The rotary embedding, out of place, of x [tokens, heads, D]. A channel c below R has a partner p in its pair, and the
// others pass unchanged:
//
//   y[c] = x[c] * cos[c] + x[p] * sign[c] * sin[c]      sign is -1 for the first of a pair
//   y[c] = x[c] * cos[c] + x[p] * sign[p] * sin[p]      when transposed, which gives the gradient of x
//
// Each vector core takes a slice of the tokens. x may be strided, and y is dense.
#include "heads.h"

namespace mindspeed_ops {

class Rotary : RotaryHeads {
public:
    __aicore__ __inline__ Rotary(AscendC::TPipe& pipe, const RotaryTiling& tiling, GM_ADDR x, GM_ADDR cos, GM_ADDR sin,
                                 GM_ADDR y)
        : RotaryHeads(pipe, tiling),
          x_(x),
          cos_{cos, tiling.rotary, tiling.tableType},
          sin_{sin, tiling.rotary, tiling.tableType},
          y_{y, tiling.channels, tiling.xType},
          tileBytes_(tileShape_.rows * tiling.pitch * y_.ElementBytes()),
          tableBytes_(tableShape_.rows * tiling.pitch * cos_.ElementBytes()),
          wideCos_(AllocateTile(pipe, tableShape_)),
          signedSin_(AllocateTile(pipe, tableShape_)) {
        pipe.InitBuffer(in_, 2, tileBytes_ + 2 * tableBytes_);
        pipe.InitBuffer(out_, 2, tileBytes_);
        if (t_.xType == kFloat32) return;
        wideX_ = AllocateTile(pipe, tileShape_);
        wideY_ = AllocateTile(pipe, tileShape_);
    }

    __aicore__ __inline__ void Run() {
        for (LaneWalk batches(t_.batches, t_.length); !batches.Done(); batches.Advance()) {
            const Range slice = batches.Slice();
            for (int64_t token = slice.begin; token < slice.end; token += t_.tileTokens) {
                const Range tokens = slice.Within({token, token + t_.tileTokens});
                for (int64_t head = 0; head < t_.heads; head += t_.tileHeads) {
                    RunTile(TileAt(batches.Lane(), tokens, head));
                }
            }
        }
    }

private:
    __aicore__ __inline__ void RunTile(const HeadTile& tile) {
        const Tile rows = DenseRows(tile), table = TableRows(tile);
        Bytes in = in_.AllocTensor<uint8_t>();
        CopyHeadsIn(in, x_, t_.x, tile);
        cos_.CopyIn(in[tileBytes_], table);
        sin_.CopyIn(in[tileBytes_ + tableBytes_], table);
        in_.EnQue(in);
        in = in_.DeQue<uint8_t>();
        Bytes out = out_.AllocTensor<uint8_t>();

        const Floats x = AsFloats(in, t_.xType, wideX_, rows);
        const Floats y = t_.xType == kFloat32 ? out.ReinterpretCast<float>() : wideY_;
        if (t_.rotary < t_.channels) CopyFloats(y, x, rows.Count());
        Combine<Arithmetic::kMul>(y, x, AsFloats(in[tileBytes_], t_.tableType, wideCos_, table), tile, t_.rotary);
        const Floats sin = AsFloats(in[tileBytes_ + tableBytes_], t_.tableType, signedSin_, table);
        Elementwise<Arithmetic::kMul>(Full(signedSin_, table), Full(sin, table), EachRow(signs_), table);
        AddPartners(y, x, tile);
        in_.FreeTensor(in);

        if (t_.xType != kFloat32) y_.FromFloats(out, y, rows);
        out_.EnQue(out);
        out = out_.DeQue<uint8_t>();
        y_.CopyOut(out, rows);
        out_.FreeTensor(out);
    }

    __aicore__ __inline__ void AddPartners(const Floats& y, const Floats& x, const HeadTile& tile) {
        const uint32_t cols = PartneredChannels();
        const bool gathersSin = t_.transposed && !t_.alignedHalves;
        if (gathersSin) CopyFloats(signedSin_, Partners(signedSin_, TableRows(tile)), TableRows(tile).Count());
        const Floats partners = Partners(x, DenseRows(tile));
        for (uint32_t col = 0; col < t_.rotary; col += cols) {
            const Floats sin = signedSin_[t_.transposed ? t_.rotary - cols - col : col];
            Combine<Arithmetic::kMulAdd>(y[col], col == 0 ? partners : x, sin, tile, cols);
        }
    }

    // Each head meets its token's row of the table. An instruction runs down the heads of a token, or down the tokens
    // of a head where that makes it longer.
    template <Arithmetic op>
    __aicore__ __inline__ void Combine(const Floats& y, const Floats& x, const Floats& table, const HeadTile& tile,
                                       uint32_t cols) const {
        const uint32_t pitch = t_.pitch, tokenPitch = tile.heads * pitch;
        const bool byHead = tile.heads < tile.tokens && tokenPitch <= kMaxRepeatStepFloats;
        const uint32_t step = byHead ? pitch : tokenPitch, rowStep = byHead ? tokenPitch : pitch;
        const Tile run{0, 0, byHead ? tile.tokens : tile.heads, cols, pitch};
        for (uint32_t i = 0; i < (byHead ? tile.heads : tile.tokens); ++i) {
            const Operand factors = byHead ? Full(table, run) : EachRow(table[i * pitch]);
            Elementwise<op>({y[i * step], rowStep, 1}, {x[i * step], rowStep, 1}, factors, run);
        }
    }

    GM_ADDR x_;
    const Matrix cos_;
    const Matrix sin_;
    const Matrix y_;
    const uint32_t tileBytes_;
    const uint32_t tableBytes_;
    const Floats wideCos_;
    const Floats signedSin_;
    Floats wideX_;
    Floats wideY_;
    // A tile of x, and then its rows of cos and of sin.
    AscendC::TQue<AscendC::TPosition::VECIN, 1> in_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> out_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_rotary(GM_ADDR x, GM_ADDR cos, GM_ADDR sin, GM_ADDR y,
                                                       GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RotaryTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::Rotary kernel(pipe, plan, x, cos, sin, y);
    kernel.Run();
}
