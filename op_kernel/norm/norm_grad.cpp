// The backward of every norm, on the vector cores. For each row, with n = (x + residual) * rstd:
//
//   du    = dy * act(gate)
//   dgate = dy * act'(gate) * (n * weight + bias)
//   dn    = du * weight
//   dx    = rstd * (dn - n * squareScale * (dn . n)) + dsum
//
// Each core also sums du * n and du over its rows, into its own row of dweight and dbias; MindspeedColumnSum adds those
// up in a fixed order. Rows wider than a tile take a first pass, which leaves dn . n in the workspace.
#include "base.h"

namespace mindspeed_ops {

struct NormGradients {
    GM_ADDR dy;
    GM_ADDR dsum;
    GM_ADDR dx;
    GM_ADDR dresidual;
    GM_ADDR dgate;
    GM_ADDR dweight;
    GM_ADDR dbias;
};

class NormBackward : NormBase {
public:
    __aicore__ __inline__ NormBackward(AscendC::TPipe& pipe, const NormTiling& tiling, const NormInputs& in,
                                       GM_ADDR rstd, const NormGradients& grads, GM_ADDR dots)
        : NormBase(pipe, tiling, in),
          dweightOut_{grads.dweight, tiling.cols, kFloat32},
          dbiasOut_{grads.dbias, tiling.cols, kFloat32},
          dyIn_(pipe, {grads.dy, tiling.cols, tiling.yType}, tiling.tile),
          dsumIn_(pipe, {grads.dsum, tiling.cols, tiling.sumType}, tiling.tile),
          rstdIn_(pipe, {rstd, tiling.rows, kFloat32}, PerRowShape(tiling.tile)),
          dotsIn_(pipe, {dots, tiling.rows, tiling.twoPass ? kFloat32 : kAbsent}, PerRowShape(tiling.tile)),
          dotsOut_(pipe, {dots, tiling.rows, tiling.twoPass ? kFloat32 : kAbsent}, PerRowShape(tiling.tile)),
          dxOut_(pipe, {grads.dx, tiling.cols, tiling.xType}, tiling.tile),
          dresidualOut_(pipe, {grads.dresidual, tiling.cols, tiling.dresidualType}, tiling.tile),
          dgateOut_(pipe, {grads.dgate, tiling.cols, tiling.gateType}, tiling.tile),
          dotBlocks_(AllocateBlocks(pipe)),
          rowTotal_(AllocateFloats(pipe, 1)),
          ones_(AllocateFloats(pipe, kBlockFloats)) {
        if (biasIn_.Present()) dbias_ = AllocateFloats(pipe, tiling.tile.pitch);
        if (biasIn_.Present() && gateIn_.Present()) bias_ = AllocateFloats(pipe, tiling.tile.pitch);
        AllocateTiles(pipe, weightIn_.Present() ? tiling.tile.rows * tiling.tile.pitch : 0);
        if (gateIn_.Present()) dgate_ = AllocateUnskewedTile(pipe);
        AscendC::Duplicate(ones_, 1.0f, kBlockFloats);
    }

    // The first pass of wide rows is strip -1 of the same loop, since two loops would not fit the instruction cache.
    __aicore__ __inline__ void Run() {
        if (t_.cols == 0) return;
        for (int64_t col = t_.twoPass ? -int64_t{t_.tile.cols} : 0; col < t_.cols; col += t_.tile.cols) {
            const bool isFirstPass = col < 0;
            const Range cols = isFirstPass ? Range{0, t_.cols} : Strip(col);
            rstdIn_.Start({0, 1}, rows_);
            StartSum(rows_, cols);
            gateIn_.Start(rows_, cols);
            dyIn_.Start(rows_, cols);
            if (!isFirstPass) BeginStrip(cols);
            for (TileWalk walk(t_.tile, rows_, cols); !walk.Done(); walk.Advance()) Step(walk.Current(), isFirstPass);
            // The strips read the workspace back.
            isFirstPass ? AscendC::PipeBarrier<PIPE_ALL>() : EndStrip(cols);
        }
    }

private:
    // As tall as a tile, so that a tile adds to it in one instruction. EndStrip adds its rows up.
    __aicore__ __inline__ const Floats& Dweight() const { return between_; }

    // With no weight and no gate, only the projection needs n. Its two factors of rstd can then go to the dot instead.
    __aicore__ __inline__ bool RstdIsDeferred() const {
        return !t_.xIsNormalised && !weightIn_.Present() && !gateIn_.Present();
    }

    __aicore__ __inline__ void BeginStrip(const Range& strip) {
        dotsIn_.Start({0, 1}, rows_);
        dsumIn_.Start(rows_, strip);
        LoadParameter(weight_, weightIn_, strip);
        if (gateIn_.Present()) LoadParameter(bias_, biasIn_, strip);
        if (weightIn_.Present())
            AscendC::Duplicate(Dweight(), 0.0f, static_cast<int32_t>(t_.tile.rows * t_.tile.pitch));
        if (biasIn_.Present()) AscendC::Duplicate(dbias_, 0.0f, static_cast<int32_t>(t_.tile.pitch));
    }

    __aicore__ __inline__ void EndStrip(const Range& strip) {
        const Tile own = StripRow(AscendC::GetBlockIdx(), strip);
        if (biasIn_.Present()) Store(dbiasOut_, dbias_, own, other_);
        if (!weightIn_.Present()) return;
        AscendC::Duplicate(x_, 0.0f, own.Count());
        AccumulateRows(x_, Dweight(), own.WithRows({0, t_.tile.rows}));
        Store(dweightOut_, x_, own, other_);
    }

    __aicore__ __inline__ void Step(const Tile& tile, bool isFirstPass) {
        if (isFirstPass) LoadParameter(weight_, weightIn_, Strip(tile.col));
        if (!isFirstPass || tile.col == 0) {
            rstdIn_.Next(rstd_, PerRowTile(tile));
            Spread(rstdBlocks_, rstd_, tile);
        }
        // x_ = n and other_ = du.
        NextSum(tile);
        if (!t_.xIsNormalised && !RstdIsDeferred()) Scale(x_, PerRow(rstdBlocks_), tile);
        dyIn_.Next(gateIn_.Present() ? dgate_ : other_, tile);
        if (gateIn_.Present()) NextGate(tile);
        if (!isFirstPass) {
            if (gateIn_.Present()) WriteDgate(tile);
            if (biasIn_.Present()) AccumulateRows(dbias_, other_, tile);
            if (weightIn_.Present()) AscendC::MulAddDst(Dweight(), other_, x_, tile.Count());
        }
        // other_ = dn.
        if (weightIn_.Present()) Scale(other_, EachRow(weight_), tile);
        if (t_.twoPass && !isFirstPass) {
            dotsIn_.Next(dots_, PerRowTile(tile));
        } else {
            DotWithX(dots_, other_, dotBlocks_, tile);
        }
        isFirstPass ? AddToRowTotal(tile) : WriteDx(tile);
    }

    // Turns the dy in dgate_ into dy * act'(gate), and leaves other_ = du. With s = sigmoid(gate), that is du * (1 -
    // s), and for silu dy * s more.
    __aicore__ __inline__ void NextGate(const Tile& tile) {
        const int32_t count = tile.Count();
        const Floats& sigmoid = denominator_;
        gateIn_.Next(other_, tile);
        AscendC::Muls(denominator_, other_, -1.0f, count);
        AscendC::Exp(denominator_, denominator_, count);
        AscendC::Adds(denominator_, denominator_, 1.0f, count);
        FromOne<Arithmetic::kDiv>(denominator_, tile);
        AscendC::Mul(dgate_, dgate_, sigmoid, count);
        FromOne<Arithmetic::kSub>(sigmoid, tile);
        if (t_.siluGate) {
            AscendC::Mul(other_, other_, dgate_, count);
            AscendC::MulAddDst(dgate_, other_, sigmoid, count);
        } else {
            CopyFloats(other_, dgate_, count);
            AscendC::Mul(dgate_, dgate_, sigmoid, count);
        }
    }

    // data = 1 op data, up to the end of the tile's last repeat.
    template <Arithmetic op>
    __aicore__ __inline__ void FromOne(const Floats& data, const Tile& tile) const {
        Repeat<op>(data, ones_, data, kRepeatFloats, RoundUp(tile.Count(), kRepeatFloats) / kRepeatFloats,
                   AscendC::BinaryRepeatParams(1, 0, 1, 8, 0, 8));
    }

    __aicore__ __inline__ void WriteDgate(const Tile& tile) {
        const Floats& ungated = denominator_;
        if (weightIn_.Present()) {
            Elementwise<Arithmetic::kMul>(Full(ungated, tile), Full(x_, tile), EachRow(weight_), tile);
        } else {
            CopyFloats(ungated, x_, tile.Count());
        }
        if (biasIn_.Present()) Shift(ungated, EachRow(bias_), tile);
        AscendC::Mul(dgate_, dgate_, ungated, tile.Count());
        dgateOut_.Put(dgate_, tile);
    }

    __aicore__ __inline__ void AddToRowTotal(const Tile& tile) {
        if (tile.col == 0) AscendC::Duplicate(rowTotal_, 0.0f, 1);
        AscendC::Add(rowTotal_, rowTotal_, dots_, 1);
        if (tile.col + tile.cols == t_.cols) dotsOut_.Put(rowTotal_, PerRowTile(tile));
    }

    __aicore__ __inline__ void WriteDx(const Tile& tile) {
        AscendC::Muls(dots_, dots_, -t_.squareScale, static_cast<int32_t>(tile.rows));
        for (int32_t factor = 0; factor < 2 * RstdIsDeferred(); ++factor) {
            AscendC::Mul(dots_, dots_, rstd_, static_cast<int32_t>(tile.rows));
        }
        Spread(dotBlocks_, dots_, tile);
        Elementwise<Arithmetic::kMulAdd>(Full(other_, tile), Full(x_, tile), PerRow(dotBlocks_), tile);
        Scale(other_, PerRow(rstdBlocks_), tile);
        if (dsumIn_.Present()) {
            dsumIn_.Next(x_, tile);
            AscendC::Add(other_, other_, x_, tile.Count());
        }
        dxOut_.Put(other_, tile);
        if (dresidualOut_.Present()) dresidualOut_.Put(other_, tile);
    }

    const Matrix dweightOut_;
    const Matrix dbiasOut_;
    TileReader dyIn_;
    TileReader dsumIn_;
    TileReader rstdIn_;
    TileReader dotsIn_;
    TileWriter dotsOut_;
    TileWriter dxOut_;
    TileWriter dresidualOut_;
    TileWriter dgateOut_;
    const Floats dotBlocks_;
    const Floats rowTotal_;
    const Floats ones_;
    Floats dbias_;
    Floats dgate_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_norm_grad(GM_ADDR dy, GM_ADDR x, GM_ADDR rstd, GM_ADDR residual,
                                                          GM_ADDR gate, GM_ADDR weight, GM_ADDR bias, GM_ADDR dsum,
                                                          GM_ADDR dx, GM_ADDR dresidual, GM_ADDR dgate, GM_ADDR dweight,
                                                          GM_ADDR dbias, GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::NormTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    GM_ADDR dots = plan.twoPass ? AscendC::GetUserWorkspace(workspace) : workspace;
    mindspeed_ops::NormBackward kernel(pipe, plan, {x, residual, gate, weight, bias}, rstd,
                                       {dy, dsum, dx, dresidual, dgate, dweight, dbias}, dots);
    kernel.Run();
}
