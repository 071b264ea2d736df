// The inverse of I + A for each chunk and head of A [tokens, heads, chunk], on the vector cores. Only what lies below a
// chunk's diagonal is read, and the columns past a short chunk are zero.
#include "../../common/vector/chunks.h"
#include "../../common/vector/tile_io.h"
#include "../../common/vector/triangle.h"
#include "solve_tiling.h"

namespace mindspeed_ops {

// For each element of a square, this gives the byte at which Gather finds its mirror image.
__aicore__ __inline__ AscendC::LocalTensor<uint32_t> MirrorOffsets(AscendC::TPipe& pipe) {
    constexpr int32_t side = kSquareSide;
    constexpr int32_t bytes = sizeof(float);
    const AscendC::LocalTensor<int32_t> offsets = AllocateSquare(pipe).ReinterpretCast<int32_t>();
    for (int32_t col = 0; col < side; ++col) offsets.SetValue(col, col * side * bytes);
    for (int32_t rows = 1; rows < side; rows *= 2)
        AscendC::Adds(offsets[rows * side], offsets, rows * bytes, rows * side);
    return offsets.ReinterpretCast<uint32_t>();
}

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_solve_tril(GM_ADDR a, GM_ADDR cuSeqlens, GM_ADDR inverse,
                                                           GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SolveTrilTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileIo io(pipe);
    const Triangle triangle(pipe);
    const AscendC::LocalTensor<uint32_t> mirror = MirrorOffsets(pipe);
    const Floats given = AllocateSquare(pipe);
    const Floats transposed = AllocateSquare(pipe);
    const Floats scratch = AllocateSquare(pipe);
    const Matrix source{a, plan.heads * plan.chunk, plan.inputType};
    const Matrix target{inverse, source.width, plan.outputType};

    const ChunkOrder order{ChunkOrder::kAny, plan.chunk, plan.heads};
    for (ChunkWalk walk(cuSeqlens, plan.sequences, order, AscendC::GetBlockIdx(), AscendC::GetBlockNum()); !walk.Done();
         walk.Advance()) {
        const Chunk chunk = walk.Current();
        const Tile rows{chunk.token, chunk.head * plan.chunk, chunk.rows, plan.chunk, kSquareSide};
        io.Read(given, source, rows);
        AscendC::Muls(given, given, -1.0f, rows.Count());
        triangle.InvertTransposed(transposed, given, scratch, Square(chunk.rows));
        AscendC::Gather(given, transposed, mirror, 0, rows.Count());
        io.Write(target, given, rows);
    }
}
