#include "forward.h"

extern "C" __global__ __aicore__ void mindspeed_causal_conv1d(GM_ADDR x, GM_ADDR weight, GM_ADDR bias,
                                                              GM_ADDR initialState, GM_ADDR cuSeqlens, GM_ADDR seqIdx,
                                                              GM_ADDR residual, GM_ADDR y, GM_ADDR finalState,
                                                              GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ConvTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::ConvForward kernel(pipe, plan, {x, weight, bias, initialState, cuSeqlens, seqIdx}, residual, y,
                                      finalState);
    kernel.Run();
}
