// The inverse of I + A for each chunk and head of A [tokens, heads, chunk], on the vector cores. Only what lies below a
// chunk's diagonal is read, and the columns past a short chunk are zero.
#include "../../common/vector/chunks.h"
#include "../../common/vector/tile_io.h"
#include "../../common/vector/triangle.h"
#include "solve_tiling.h"

extern "C" __global__ __aicore__ void mindspeed_solve_tril(GM_ADDR a, GM_ADDR cuSeqlens, GM_ADDR inverse,
                                                           GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SolveTrilTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    TileIo io(pipe);
    const Triangle triangle(pipe);
    const Floats x = AllocateSquare(pipe);
    const Floats packed = AllocateFloats(pipe, kSquareSide * Triangle::kSpreadCols);
    const Floats spread = AllocateFloats(pipe, kSquareSide * Triangle::kSpreadCols * kBlockFloats);
    const Matrix source{a, plan.heads * plan.chunk, plan.inputType};
    const Matrix target{inverse, source.width, plan.outputType};

    const ChunkOrder order{ChunkOrder::kAny, plan.chunk, plan.heads};
    for (ChunkWalk walk(cuSeqlens, plan.sequences, order, AscendC::GetBlockIdx(), AscendC::GetBlockNum()); !walk.Done();
         walk.Advance()) {
        const Chunk chunk = walk.Current();
        const Tile rows{chunk.token, chunk.head * plan.chunk, chunk.rows, plan.chunk, kSquareSide};
        io.Read(x, source, rows);
        AscendC::Muls(x, x, -1.0f, rows.Count());
        PickRows(x, Full(x, rows), triangle.Below(), chunk.rows);
        triangle.Substitute(x, Square(chunk.rows), kSquareSide, packed, spread);
        io.Write(target, x, rows);
    }
}
