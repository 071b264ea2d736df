// dst[mapping[i, 1]] = src[mapping[i, 0]], in place, as bytes. A pair with an id outside its pool is skipped.
//
// If the two pools share memory, the sources are gathered beforehand. src is then that stage, with pair i's block at i.
#include "copier.h"

extern "C" __global__ __aicore__ void mindspeed_block_transfer(GM_ADDR src, GM_ADDR dst, GM_ADDR mapping,
                                                               GM_ADDR dstOut, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::BlockTransferTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    BlockCopier copier(pipe);
    const IdList ids{mapping, plan.idBytes};

    for (PieceWalk walk(plan.pairs, plan.dst.bytes); !walk.Done(); walk.Advance()) {
        const int64_t from = ids.Below(plan.src.blocks, 2 * walk.Index());
        const int64_t to = ids.Below(plan.dst.blocks, 2 * walk.Index() + 1);
        if (from < 0 || to < 0) continue;
        copier.Copy(dstOut + to * plan.dst.stride, src + (plan.staged ? walk.Index() : from) * plan.src.stride,
                    walk.Piece());
    }
    copier.Finish();
}
