// Products of experts' matrices [experts, rows, cols] with a few vectors, on the vector cores:
//
//   without weights:  y[t, k] = matrix[ids[t, k]] @ x[t]
//   with weights:     y[t] = the sum over k of weights[t, k] * matrix[ids[t, k]] @ x[t, k]
//
// An id that names no expert gives zero. Each element of a matrix is used once, so the memory binds and the cube would
// gain nothing. The cores divide the elements of y, so one token occupies all of them and no sum crosses cores.
#include "../../common/vector/id_list.h"
#include "routes.h"

namespace mindspeed_ops {

class ExpertProduct {
public:
    __aicore__ __inline__ ExpertProduct(AscendC::TPipe& pipe, const ExpertProductTiling& tiling, GM_ADDR x,
                                        GM_ADDR matrix, GM_ADDR ids, GM_ADDR weights, GM_ADDR y)
        : t_(tiling),
          own_(CoreSlice(tiling.groups * tiling.rows)),
          ids_{ids, tiling.idBytes},
          routes_(pipe, weights, tiling.groups * tiling.terms, tiling.routeType),
          xIn_(pipe, {x, tiling.cols, tiling.xType}, {1, tiling.tile.cols, tiling.tile.pitch, tiling.tile.depth}),
          matrixIn_(pipe, {matrix, tiling.cols, tiling.matrixType}, tiling.tile),
          yOut_(pipe, {y, tiling.rows, tiling.xType}, {1, kExpertBandRows, kExpertBandRows, 1}),
          block_(AllocateTile(pipe, tiling.tile)),
          x_(AllocateFloats(pipe, tiling.tile.pitch)),
          folded_(AllocateFloats(pipe, tiling.tile.rows * kRepeatFloats)),
          dots_(AllocateFloats(pipe, kExpertBandRows)),
          sums_(AllocateFloats(pipe, kExpertBandRows)) {}

    __aicore__ __inline__ void Run() {
        for (int64_t at = own_.begin; at < own_.end;) {
            const int64_t first = at % t_.rows;
            const auto count =
                static_cast<uint32_t>(Least<int64_t>(Least(own_.end - at, t_.rows - first), kExpertBandRows));
            const Tile band{at / t_.rows, first, 1, count, RoundUp(count, kPitchMultiple)};
            AscendC::Duplicate(sums_, 0.0f, band.Count());
            for (int64_t term = 0; term < t_.terms; ++term) AddExpert(band.row * t_.terms + term, band);
            yOut_.Put(sums_, band);
            at += count;
        }
    }

private:
    // `band` is a tile of y, so its columns are rows of the matrix.
    __aicore__ __inline__ void AddExpert(int64_t pair, const Tile& band) {
        const int64_t expert = ids_.Below(t_.experts, pair);
        if (expert < 0) return;
        const Range rows{expert * t_.rows + band.col, expert * t_.rows + band.col + band.cols};
        const int64_t xRow = pair / t_.sharers;
        for (int64_t col = 0; col < t_.cols; col += t_.tile.cols) {
            const Range cols{col, Least<int64_t>(col + t_.tile.cols, t_.cols)};
            xIn_.Start({xRow, xRow + 1}, cols);
            matrixIn_.Start(rows, cols);
            xIn_.Next(x_, {xRow, col, 1, static_cast<uint32_t>(cols.Size()), t_.tile.pitch});
            for (TileWalk walk(t_.tile, rows, cols); !walk.Done(); walk.Advance()) {
                const Tile tile = walk.Current();
                matrixIn_.Next(block_, tile);
                DotWithX(dots_[static_cast<uint32_t>(tile.row - rows.begin)], tile);
            }
            if (routes_.Present()) {
                const int64_t lastPair = (own_.end + t_.rows - 1) / t_.rows * t_.terms;
                Scale(dots_, PerRow(routes_.Blocks({pair, pair + 1}, lastPair)), band);
            }
            AscendC::Add(sums_, sums_, dots_, static_cast<int32_t>(band.cols));
        }
    }

    // Every instruction takes one repeat from each row. The products fold onto it before the slow reduction.
    __aicore__ __inline__ void DotWithX(const Floats& dots, const Tile& tile) {
        const uint32_t lanes = Least(kRepeatFloats, tile.cols);
        const AscendC::BinaryRepeatParams down(1, 1, 1, 8, Full(block_, tile).RowBlocks(), 0);
        Repeat<Arithmetic::kMul>(folded_, block_, x_, lanes, tile.rows, down);
        for (uint32_t col = lanes; col < tile.cols; col += kRepeatFloats) {
            Repeat<Arithmetic::kMulAdd>(folded_, block_[col], x_[col], Least(kRepeatFloats, tile.cols - col), tile.rows,
                                        down);
        }
        AscendC::WholeReduceSum(dots, folded_, static_cast<int32_t>(lanes), static_cast<int32_t>(tile.rows), 1, 1, 8);
    }

    const ExpertProductTiling& t_;
    const Range own_;
    const IdList ids_;
    RouteWeights routes_;
    TileReader xIn_;
    TileReader matrixIn_;
    TileWriter yOut_;
    const Floats block_;
    const Floats x_;
    const Floats folded_;
    const Floats dots_;
    const Floats sums_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_expert_product(GM_ADDR x, GM_ADDR matrix, GM_ADDR ids, GM_ADDR weights,
                                                               GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ExpertProductTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::ExpertProduct kernel(pipe, plan, x, matrix, ids, weights, y);
    kernel.Run();
}
