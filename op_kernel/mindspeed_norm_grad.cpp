// The backward of every norm, on the vector cores. For each row, with n = (x + residual) * rstd:
//
//   du    = dy * act(gate)
//   dgate = dy * act'(gate) * (n * weight + bias)
//   dn    = du * weight
//   dx    = rstd * (dn - n * squareScale * (dn . n)) + dsum
//
// Each core also sums du * n and du over its rows, into its own row of dweight and dbias; MindspeedColumnSum adds those
// up in a fixed order. Rows wider than a tile take a first pass, which leaves dn . n in the workspace.
#include "common/activation.h"
#include "norms/base.h"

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
          dotBlocks_(AllocateFloats(pipe, RoundUp(tiling.tile.rows, 8) * kBlockFloats)),
          rowTotal_(AllocateFloats(pipe, 1)) {
        if (weightIn_.Present()) dweight_ = AllocateTile(pipe, tiling.tile);
        if (biasIn_.Present()) dbias_ = AllocateFloats(pipe, tiling.tile.pitch);
        if (!gateIn_.Present()) return;
        gate_ = AllocateTile(pipe, tiling.tile);
        slope_ = AllocateTile(pipe, tiling.tile);
        if (biasIn_.Present()) bias_ = AllocateFloats(pipe, tiling.tile.pitch);
    }

    __aicore__ __inline__ void Run() {
        if (t_.twoPass) MeasureWideRows();
        for (int64_t col = 0; col < t_.cols; col += t_.tile.cols) {
            const Range strip = Strip(col);
            rstdIn_.Start({0, 1}, rows_);
            dotsIn_.Start({0, 1}, rows_);
            StartInputs(strip);
            dsumIn_.Start(rows_, strip);
            BeginStrip(strip);
            for (TileWalk walk(t_.tile, rows_, strip); !walk.Done(); walk.Advance()) Differentiate(walk.Current());
            EndStrip(strip);
        }
    }

private:
    // With no weight and no gate, only the projection needs n. Its two factors of rstd can then go to the dot instead.
    __aicore__ __inline__ bool RstdIsDeferred() const {
        return !t_.xIsNormalised && !weightIn_.Present() && !gateIn_.Present();
    }

    __aicore__ __inline__ void StartInputs(const Range& cols) {
        StartSum(rows_, cols);
        dyIn_.Start(rows_, cols);
        gateIn_.Start(rows_, cols);
    }

    // x_ = n and other_ = du. With a gate, slope_ is left as TimesSigmoid's denominator, and other_ lacks silu's
    // factor.
    __aicore__ __inline__ void NextInputs(const Tile& tile) {
        NextSum(tile);
        if (!t_.xIsNormalised && !RstdIsDeferred()) Scale(x_, PerRow(rstdBlocks_), tile);
        dyIn_.Next(other_, tile);
        if (!gateIn_.Present()) return;
        gateIn_.Next(gate_, tile);
        TimesSigmoid(other_, gate_, slope_, tile.Count());
    }

    __aicore__ __inline__ void NextRstd(const Tile& tile) {
        rstdIn_.Next(rstd_, PerRowTile(tile));
        Spread(rstdBlocks_, rstd_, tile);
    }

    __aicore__ __inline__ void MeasureWideRows() {
        const Range cols{0, t_.cols};
        rstdIn_.Start({0, 1}, rows_);
        StartInputs(cols);
        for (int64_t row = rows_.begin; row < rows_.end; ++row) {
            const Tile first = StripRow(row, Strip(0));
            NextRstd(first);
            AscendC::Duplicate(rowTotal_, 0.0f, 1);
            for (TileWalk walk(t_.tile, {row, row + 1}, cols); !walk.Done(); walk.Advance()) {
                const Tile tile = walk.Current();
                LoadParameter(weight_, weightIn_, Strip(tile.col));
                NextInputs(tile);
                if (gateIn_.Present() && t_.siluGate) AscendC::Mul(other_, other_, gate_, tile.Count());
                if (weightIn_.Present()) Scale(other_, EachRow(weight_), tile);
                RowDots(dots_, other_, x_, dotScratch_, tile);
                AscendC::Add(rowTotal_, rowTotal_, dots_, 1);
            }
            dotsOut_.Put(rowTotal_, PerRowTile(first));
        }
        // The second pass reads the workspace back.
        AscendC::PipeBarrier<PIPE_ALL>();
    }

    __aicore__ __inline__ void BeginStrip(const Range& strip) {
        LoadParameter(weight_, weightIn_, strip);
        if (gateIn_.Present()) LoadParameter(bias_, biasIn_, strip);
        if (weightIn_.Present()) AscendC::Duplicate(dweight_, 0.0f, static_cast<int32_t>(t_.tile.rows * t_.tile.pitch));
        if (biasIn_.Present()) AscendC::Duplicate(dbias_, 0.0f, static_cast<int32_t>(t_.tile.pitch));
    }

    __aicore__ __inline__ void EndStrip(const Range& strip) {
        const Tile own = StripRow(AscendC::GetBlockIdx(), strip);
        if (biasIn_.Present()) Store(dbiasOut_, dbias_, own, other_);
        if (!weightIn_.Present()) return;
        AscendC::Duplicate(x_, 0.0f, own.Count());
        AccumulateRows(x_, dweight_, own.WithRows({0, t_.tile.rows}));
        Store(dweightOut_, x_, own, other_);
    }

    // Writes dgate, and leaves other_ = du.
    __aicore__ __inline__ void DifferentiateGate(const Tile& tile) {
        const int32_t count = tile.Count();
        if (t_.siluGate) {
            ToSiluExcess(slope_, gate_, count);
            AscendC::Adds(slope_, slope_, 1.0f, count);
            AscendC::Mul(slope_, slope_, other_, count);
            AscendC::Mul(other_, other_, gate_, count);
        } else {
            AscendC::Div(slope_, other_, slope_, count);
            AscendC::Sub(slope_, other_, slope_, count);
        }
        if (weightIn_.Present()) {
            Sweep<Arithmetic::kMul>(Full(gate_, tile), Full(x_, tile), EachRow(weight_), tile);
        } else {
            CopyFloats(gate_, x_, count);
        }
        if (biasIn_.Present()) Shift(gate_, EachRow(bias_), tile);
        AscendC::Mul(slope_, slope_, gate_, count);
        dgateOut_.Put(slope_, tile);
    }

    __aicore__ __inline__ void Differentiate(const Tile& tile) {
        NextRstd(tile);
        NextInputs(tile);
        if (gateIn_.Present()) DifferentiateGate(tile);
        if (biasIn_.Present()) AccumulateRows(dbias_, other_, tile);
        if (weightIn_.Present()) {
            AscendC::MulAddDst(dweight_, other_, x_, tile.Count());
            Scale(other_, EachRow(weight_), tile);
        }
        if (t_.twoPass) {
            dotsIn_.Next(dots_, PerRowTile(tile));
        } else {
            RowDots(dots_, other_, x_, dotScratch_, tile);
        }
        AscendC::Muls(dots_, dots_, -t_.squareScale, static_cast<int32_t>(tile.rows));
        for (int32_t factor = 0; factor < 2 * RstdIsDeferred(); ++factor) {
            AscendC::Mul(dots_, dots_, rstd_, static_cast<int32_t>(tile.rows));
        }
        Spread(dotBlocks_, dots_, tile);
        Sweep<Arithmetic::kMulAdd>(Full(other_, tile), Full(x_, tile), PerRow(dotBlocks_), tile);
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
    // As tall as a tile, so that a tile adds to it in one instruction. EndStrip adds its rows up.
    Floats dweight_;
    Floats dbias_;
    Floats gate_;
    Floats slope_;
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
