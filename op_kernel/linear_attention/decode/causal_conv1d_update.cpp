#include "convolution_step.h"

extern "C" __global__ __aicore__ void mindspeed_causal_conv1d_update(GM_ADDR x, GM_ADDR state, GM_ADDR weight,
                                                                     GM_ADDR bias, GM_ADDR stateIndices,
                                                                     GM_ADDR stateOut, GM_ADDR y, GM_ADDR workspace,
                                                                     GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ConvUpdateTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const mindspeed_ops::ConvUpdateTensors tensors{x, state, weight, bias, stateIndices, stateOut, y};
    if (plan.conv.isStep) {
        mindspeed_ops::ConvStep(pipe, plan, tensors).Run();
    } else {
        mindspeed_ops::ConvUpdate(pipe, plan, tensors).Run();
    }
}
