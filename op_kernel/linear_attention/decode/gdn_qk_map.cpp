// q and k from key heads to value heads, on the vector cores. For each row x of [tokens * key heads, K]:
//
//   y = x / sqrt(x . x + 1e-6), written once for each value head of the group
//
// Each core takes a slice of the rows. A row is rounded once, and its copies are laid side by side in the buffer, so
// that they leave in long bursts.
#include "../../common/vector/stream.h"
#include "tiling.h"
#include "unit_rows.h"

namespace mindspeed_ops {

class QkMap {
public:
    __aicore__ __inline__ QkMap(AscendC::TPipe& pipe, const QkMapTiling& tiling, uint32_t elementBytes)
        : t_(tiling),
          rowWords_(tiling.tile.pitch * elementBytes / sizeof(int32_t)),
          x_(AllocateTile(pipe, tiling.tile)),
          rounded_(AllocateTile(pipe, tiling.tile).ReinterpretCast<uint8_t>()),
          unitRows_(pipe, tiling.tile) {
        pipe.InitBuffer(out_, 2, tiling.tile.rows * tiling.copies * tiling.tile.pitch * elementBytes);
    }

    __aicore__ __inline__ void Map(TileReader& in, const Matrix& target, const Tile& tile) {
        in.Next(x_, tile);
        Scale(x_, unitRows_.Factors(x_, tile), tile);
        Bytes raw = out_.AllocTensor<uint8_t>();
        target.FromFloats(t_.copies == 1 ? raw : rounded_, x_, tile);
        if (t_.copies > 1) Replicate(raw.ReinterpretCast<int32_t>(), rounded_.ReinterpretCast<int32_t>(), tile.rows);
        out_.EnQue(raw);
        raw = out_.DeQue<uint8_t>();
        Tile wide{tile.row, 0, tile.rows, t_.copies * tile.cols, t_.copies * tile.pitch};
        for (; wide.col < target.width; wide.col += wide.cols) target.CopyOut(raw, wide);
        out_.FreeTensor(raw);
    }

private:
    using Words = AscendC::LocalTensor<int32_t>;

    // Adding an integer zero moves the bits of any type.
    __aicore__ __inline__ void Replicate(const Words& dst, const Words& src, uint32_t rows) {
        const AscendC::UnaryRepeatParams down(1, 1, t_.copies * rowWords_ / kBlockFloats, rowWords_ / kBlockFloats);
        for (uint32_t copy = 0; copy < t_.copies; ++copy) {
            for (uint32_t word = 0; word < rowWords_; word += kRepeatFloats) {
                const uint64_t mask = Least(kRepeatFloats, rowWords_ - word);
                AscendC::Adds(dst[copy * rowWords_ + word], src[word], int32_t{0}, mask, rows, down);
            }
        }
    }

    const QkMapTiling& t_;
    const uint32_t rowWords_;
    const Floats x_;
    const Bytes rounded_;
    UnitRows unitRows_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> out_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_gdn_qk_map(GM_ADDR q, GM_ADDR k, GM_ADDR qMapped, GM_ADDR kMapped,
                                                           GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::QkMapTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const Range rows = CoreSlice(plan.rows);
    const Range cols{0, plan.tile.cols};
    TileReader qIn(pipe, {q, cols.end, plan.type}, plan.tile);
    TileReader kIn(pipe, {k, cols.end, plan.type}, plan.tile);
    const Matrix qOut{qMapped, plan.group * cols.end, plan.type};
    const Matrix kOut{kMapped, plan.group * cols.end, plan.type};
    QkMap kernel(pipe, plan, qOut.ElementBytes());

    qIn.Start(rows, cols);
    kIn.Start(rows, cols);
    for (TileWalk walk(plan.tile, rows, cols); !walk.Done(); walk.Advance()) {
        kernel.Map(qIn, qOut, walk.Current());
        kernel.Map(kIn, kOut, walk.Current());
    }
}
