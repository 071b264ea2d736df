// The forward of every norm, on the vector cores. For each row of [rows, cols]:
//
//   sum  = x + residual                                  rounded to its output type if roundSum
//   rstd = 1 / sqrt(squareScale * sum . sum + epsilon)
//   y    = (sum * rstd * weight + bias) * act(gate)      act is silu or sigmoid
//
// All but x is optional. Each core takes a slice of the rows, many to a tile, and reads them once. Rows wider than a
// tile are read twice: once for rstd, and again strip by strip.
#include "../common/vector/activation.h"
#include "base.h"

namespace mindspeed_ops {

class NormForward : NormBase {
public:
    __aicore__ __inline__ NormForward(AscendC::TPipe& pipe, const NormTiling& tiling, const NormInputs& in, GM_ADDR y,
                                      GM_ADDR rstd, GM_ADDR sum)
        : NormBase(pipe, tiling, in),
          rstdIn_(pipe, {rstd, tiling.rows, tiling.twoPass ? kFloat32 : kAbsent}, PerRowShape(tiling.tile)),
          rstdOut_(pipe, {rstd, tiling.rows, kFloat32}, PerRowShape(tiling.tile)),
          yOut_(pipe, {y, tiling.cols, tiling.yType}, tiling.tile),
          sumOut_(pipe, {sum, tiling.cols, tiling.sumType}, tiling.tile) {
        if (biasIn_.Present()) bias_ = AllocateFloats(pipe, tiling.tile.pitch);
        AllocateTiles(pipe);
    }

    __aicore__ __inline__ void Run() {
        if (t_.twoPass) MeasureWideRows();
        for (int64_t col = 0; col < t_.cols; col += t_.tile.cols) {
            const Range strip = Strip(col);
            StartSum(rows_, strip);
            gateIn_.Start(rows_, strip);
            rstdIn_.Start({0, 1}, rows_);
            LoadParameter(weight_, weightIn_, strip);
            LoadParameter(bias_, biasIn_, strip);
            for (TileWalk walk(t_.tile, rows_, strip); !walk.Done(); walk.Advance()) Normalise(walk.Current());
        }
    }

private:
    __aicore__ __inline__ void MeasureWideRows() {
        const Range cols{0, t_.cols};
        StartSum(rows_, cols);
        for (int64_t row = rows_.begin; row < rows_.end; ++row) {
            AscendC::Duplicate(dots_, 0.0f, 1);
            for (TileWalk walk(t_.tile, {row, row + 1}, cols); !walk.Done(); walk.Advance()) {
                NextRoundedSum(walk.Current());
                DotWithX(rstd_, x_, rstdBlocks_, walk.Current());
                AscendC::Add(dots_, dots_, rstd_, 1);
            }
            WriteRstd(StripRow(row, Strip(0)));
        }
        // The second pass reads rstd back, and writes the sum again.
        AscendC::PipeBarrier<PIPE_ALL>();
    }

    __aicore__ __inline__ void NextRoundedSum(const Tile& tile) {
        NextSum(tile);
        if (sumOut_.Present()) sumOut_.Put(x_, tile, t_.roundSum);
    }

    __aicore__ __inline__ void WriteRstd(const Tile& tile) {
        const int32_t rows = static_cast<int32_t>(tile.rows);
        AscendC::Muls(dots_, dots_, t_.squareScale, rows);
        AscendC::Adds(dots_, dots_, t_.epsilon, rows);
        AscendC::Sqrt(dots_, dots_, rows);
        AscendC::Duplicate(rstd_, 1.0f, rows);
        AscendC::Div(rstd_, rstd_, dots_, rows);
        rstdOut_.Put(rstd_, PerRowTile(tile));
    }

    __aicore__ __inline__ void Normalise(const Tile& tile) {
        NextRoundedSum(tile);
        if (t_.twoPass) {
            rstdIn_.Next(rstd_, PerRowTile(tile));
        } else {
            DotWithX(dots_, x_, rstdBlocks_, tile);
            WriteRstd(tile);
        }
        Spread(rstdBlocks_, rstd_, tile);
        Scale(x_, PerRow(rstdBlocks_), tile);
        if (weightIn_.Present()) Scale(x_, EachRow(weight_), tile);
        if (biasIn_.Present()) Shift(x_, EachRow(bias_), tile);
        if (gateIn_.Present()) {
            gateIn_.Next(other_, tile);
            TimesSigmoid(x_, other_, denominator_, tile.Count());
            if (t_.siluGate) AscendC::Mul(x_, x_, other_, tile.Count());
        }
        yOut_.Put(x_, tile);
    }

    TileReader rstdIn_;
    TileWriter rstdOut_;
    TileWriter yOut_;
    TileWriter sumOut_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_norm(GM_ADDR x, GM_ADDR residual, GM_ADDR gate, GM_ADDR weight,
                                                     GM_ADDR bias, GM_ADDR y, GM_ADDR rstd, GM_ADDR sum,
                                                     GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::NormTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::NormForward kernel(pipe, plan, {x, residual, gate, weight, bias}, y, rstd, sum);
    kernel.Run();
}
