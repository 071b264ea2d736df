// out[i] = pool[ids[i]], for two pools that share their ids: keys and values, or an expert's two matrices.
//
// An id outside the pool gives zeros. With lengths, the ids are a table [sequences, width] of blocks of tokens, and
// the tokens past a sequence's length give zeros too: neither they nor their ids are read. Only bytes move.
#include "copier.h"

namespace mindspeed_ops {

class BlockGather {
public:
    __aicore__ __inline__ BlockGather(AscendC::TPipe& pipe, const BlockGatherTiling& tiling, GM_ADDR ids,
                                      GM_ADDR lengths)
        : t_(tiling), ids_{ids, tiling.idBytes}, lengths_{lengths, tiling.lengthBytes}, copier_(pipe) {}

    __aicore__ __inline__ void Run(GM_ADDR out, GM_ADDR pool, const PoolLayout& layout) {
        for (PieceWalk walk(t_.ids, layout.bytes); !walk.Done(); walk.Advance()) {
            GM_ADDR to = out + walk.Index() * layout.bytes;
            const Range piece = walk.Piece();
            const Range used = piece.Within({0, UsedBytes(walk.Index(), layout.bytes)});
            const int64_t id = used.Empty() ? -1 : ids_.Below(layout.blocks, walk.Index());
            if (id >= 0) copier_.Copy(to, pool + id * layout.stride, used);
            copier_.Clear(to, {id >= 0 ? used.end : piece.begin, piece.end});
        }
        copier_.Finish();
    }

private:
    __aicore__ __inline__ int64_t UsedBytes(int64_t index, int64_t blockBytes) const {
        if (!lengths_.Present()) return blockBytes;
        const int64_t first = index % t_.tableWidth * t_.blockTokens;
        const int64_t end = Least(Greatest(lengths_.At(index / t_.tableWidth), first), first + t_.blockTokens);
        return (end - first) * (blockBytes / t_.blockTokens);
    }

    const BlockGatherTiling& t_;
    const IdList ids_;
    const IdList lengths_;
    BlockCopier copier_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_block_gather(GM_ADDR first, GM_ADDR second, GM_ADDR ids,
                                                             GM_ADDR lengths, GM_ADDR firstOut, GM_ADDR secondOut,
                                                             GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::BlockGatherTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::BlockGather kernel(pipe, plan, ids, lengths);
    kernel.Run(firstOut, first, plan.first);
    kernel.Run(secondOut, second, plan.second);
}
