#include "backward.h"

extern "C" __global__ __aicore__ void mindspeed_rope_grad(GM_ADDR dy, GM_ADDR cos, GM_ADDR sin, GM_ADDR kept,
                                                          GM_ADDR dx, GM_ADDR dcos, GM_ADDR dsin, GM_ADDR workspace,
                                                          GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RopeTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::RopeBackward kernel(pipe, plan, dy, cos, sin, kept, {dx, dcos, dsin});
    kernel.Run();
}
