#include "gather.h"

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
