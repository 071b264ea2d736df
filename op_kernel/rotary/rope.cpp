#include "forward.h"

extern "C" __global__ __aicore__ void mindspeed_rope(GM_ADDR x, GM_ADDR cos, GM_ADDR sin, GM_ADDR xOut, GM_ADDR kept,
                                                     GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RopeTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::RopeForward kernel(pipe, plan, x, cos, sin, xOut, kept);
    kernel.Run();
}
