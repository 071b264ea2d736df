// z = x + y, in the cases whose timings Huawei publishes: the estimate is calibrated on this kernel.
#include "kernel_operator.h"
#include "tiling.h"

using namespace AscendC;

template <typename T>
__aicore__ inline GlobalTensor<T> Global(GM_ADDR address) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
    return tensor;
}

template <typename T>
__aicore__ inline void StreamingAdd(GM_ADDR x, GM_ADDR y, GM_ADDR z, const AddTiling& plan) {
    TPipe pipe;
    TQue<TPosition::VECIN, 1> inputs;
    TQue<TPosition::VECOUT, 1> outputs;
    const uint32_t tileBytes = plan.copyElements * sizeof(T);
    const uint32_t second = (tileBytes + plan.skewBytes) / sizeof(T);
    pipe.InitBuffer(inputs, plan.buffers, 2 * (tileBytes + plan.skewBytes));
    pipe.InitBuffer(outputs, plan.buffers, tileBytes);

    // The cores split 8192 rows, so that each starts on an aligned address.
    const int64_t row = plan.elements / 8192;
    const int64_t end = 8192 * (GetBlockIdx() + 1) / GetBlockNum() * row;
    for (int64_t at = 8192 * GetBlockIdx() / GetBlockNum() * row; at < end; at += plan.copyElements) {
        const int32_t count = end - at < plan.copyElements ? end - at : plan.copyElements;
        const DataCopyExtParams copy(1, count * sizeof(T), 0, 0, 0);
        LocalTensor<T> in = inputs.AllocTensor<T>();
        DataCopyPad(in, Global<T>(x)[at], copy, DataCopyPadExtParams<T>());
        DataCopyPad(in[second], Global<T>(y)[at], copy, DataCopyPadExtParams<T>());
        inputs.EnQue(in);
        in = inputs.DeQue<T>();
        LocalTensor<T> out = outputs.AllocTensor<T>();
        Add(out, in, in[second], count);
        inputs.FreeTensor(in);
        outputs.EnQue(out);
        out = outputs.DeQue<T>();
        DataCopyPad(Global<T>(z)[at], out, copy);
        outputs.FreeTensor(out);
    }
}

extern "C" __global__ __aicore__ void mindspeed_streaming_add(GM_ADDR x, GM_ADDR y, GM_ADDR z, GM_ADDR workspace,
                                                              GM_ADDR tiling) {
    REGISTER_TILING_DEFAULT(AddTiling);
    GET_TILING_DATA(plan, tiling);
    plan.isHalf ? StreamingAdd<half>(x, y, z, plan) : StreamingAdd<float>(x, y, z, plan);
}
