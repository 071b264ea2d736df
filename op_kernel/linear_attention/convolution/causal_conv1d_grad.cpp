#include "backward.h"

extern "C" __global__ __aicore__ void mindspeed_causal_conv1d_grad(
    GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR initialState, GM_ADDR cuSeqlens, GM_ADDR seqIdx, GM_ADDR dy,
    GM_ADDR dfinal, GM_ADDR dx, GM_ADDR dweight, GM_ADDR dbias, GM_ADDR dinitial, GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ConvTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::ConvBackward kernel(pipe, plan, {x, weight, bias, initialState, cuSeqlens, seqIdx},
                                       {dy, dfinal, dx, dweight, dbias, dinitial});
    kernel.Run();
}
