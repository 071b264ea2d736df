// One small kernel for each rule of checked mode. Each is right, until `bug` plants its one mistake.
// test_checked.py reads the comment on each case: what the message must say. The faulting call is in that case.
#include "kernel_operator.h"
#include "tiling.h"

using namespace AscendC;

template <HardEvent event>
__aicore__ inline void Sync(bool skipped = false) {
    if (skipped) return;
    SetFlag<event>(0);
    WaitFlag<event>(0);
}

// Each of the two cores has 64 floats of x and of y. `a` starts as x's, and `b` as ones.
extern "C" __global__ __aicore__ void mindspeed_bug(GM_ADDR xAddress, GM_ADDR yAddress, GM_ADDR workspace,
                                                    GM_ADDR tiling) {
    REGISTER_TILING_DEFAULT(BugTiling);
    GET_TILING_DATA(plan, tiling);
    const bool bug = plan.planted;
    const int64_t own = 64 * GetBlockIdx();
    const DataCopyExtParams row(1, 256, 0, 0, 0);
    const DataCopyPadExtParams<float> noPad;
    GlobalTensor<float> x, y, scratch, system;
    x.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(xAddress));
    y.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(yAddress));
    scratch.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(GetUserWorkspace(workspace)));
    system.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(workspace));
    TPipe pipe;
    TBuf<> buffers[4];
    TQue<TPosition::VECIN, 1> queue;
    for (int i = 0; i < 3; ++i) pipe.InitBuffer(buffers[i], i < 2 ? 1024 : 128 * 1024);
    pipe.InitBuffer(queue, 2, 256);
    const LocalTensor<float> a = buffers[0].Get<float>(), b = buffers[1].Get<float>(), fresh = buffers[2].Get<float>();
    DataCopyPad(a, x[own], row, noPad);
    Duplicate(b, 1.0f, 256);
    PipeBarrier<PIPE_ALL>();

    if (TILING_KEY_IS(0)) {  // Adds: buffer overflow: dst reaches 4 bytes past
        Adds(b, b, 1.0f, bug ? 257 : 256);
    } else if (TILING_KEY_IS(1)) {  // buffer overflow: InitBuffer brings the unified buffer to 196640
        pipe.InitBuffer(buffers[3], 64 * 1024 - 2560 + bug);
    } else if (TILING_KEY_IS(2)) {  // Add: misaligned address: src1
        Add(fresh, b, b[bug ? 4 : 8], 64);
    } else if (TILING_KEY_IS(3)) {  // DataCopyPad in: access outside a tensor: bytes 260 to 516 of x
        DataCopyPad(a, x[own + bug], row, noPad);
    } else if (TILING_KEY_IS(4)) {  // DataCopyPad out: access outside a tensor: .* of workspace
        DataCopyPad(scratch[own + (bug ? 96 : 0)], b, row);
    } else if (TILING_KEY_IS(5)) {  // DataCopyPad out: access outside a tensor: bytes 0 to 256 of workspace
        DataCopyPad((bug ? system : scratch)[own], b, row);
    } else if (TILING_KEY_IS(6)) {  // DataCopyPad out: a write to the input x
        DataCopyPad((bug ? x : y)[own], b, row);
    } else if (TILING_KEY_IS(7)) {  // Mul: field out of range: the repeat count is 300
        Mul(fresh, b, b, 64, bug ? 300 : 255, BinaryRepeatParams(1, 1, 1, 8, 0, 0));
    } else if (TILING_KEY_IS(8)) {  // Mul: field out of range: a repeat stride is 256
        Mul(fresh, b, b, 64, 2, BinaryRepeatParams(1, 1, 1, 255 + bug, 0, 0));
    } else if (TILING_KEY_IS(9)) {  // DataCopyPad in: field out of range: the block count is 4096
        DataCopyPad(fresh, x, DataCopyExtParams(4095 + bug, 0, 0, 0, 0), noPad);
    } else if (TILING_KEY_IS(10)) {  // Add: field out of range: the mask is 128
        Add(fresh, b, b, bug ? 128 : 64, 1, BinaryRepeatParams());
    } else if (TILING_KEY_IS(11)) {  // Cast: illegal cast mode: float to bf16 needs a rounding mode
        Cast(fresh.ReinterpretCast<bfloat16_t>(), b, bug ? RoundMode::CAST_NONE : RoundMode::CAST_RINT, 64);
    } else if (TILING_KEY_IS(12)) {  // Adds: partial overlap of a source and the destination
        Adds(b[bug ? 8 : 64], b, 1.0f, 64);
    } else if (TILING_KEY_IS(13)) {  // Add: partial overlap: a repeat reads what an earlier repeat wrote
        Add(b, bug ? b : b[64], bug ? b[64] : b, 64, 3, BinaryRepeatParams(1, 1, 1, 0, bug ? 0 : 8, bug ? 8 : 0));
    } else if (TILING_KEY_IS(14)) {  // Rsqrt: imprecise instruction
        bug ? Rsqrt(b, b, 64) : Sqrt(b, b, 64);
    } else if (TILING_KEY_IS(15)) {  // Reciprocal: imprecise instruction
        bug ? Reciprocal(fresh, b, 64) : Div(fresh, b, b, 64);
    } else if (TILING_KEY_IS(16)) {  // DataCopyPad out: .* depends on uninitialised memory
        Mul(b, b, bug ? fresh : a, 64);
        Sync<HardEvent::V_MTE3>();
        DataCopyPad(y[own], b, row);
    } else if (TILING_KEY_IS(17)) {  // GetValue: .* depends on uninitialised memory
        DataCopyPad(b, x, DataCopyExtParams(1, 20, 0, 0, 0), noPad);
        Sync<HardEvent::MTE2_V>();
        WholeReduceSum(a, b, bug ? 8 : 5, 1, 1, 1, 8);
        a.GetValue(0);
    } else if (TILING_KEY_IS(18)) {  // DataCopyPad out: .* depends on uninitialised memory
        if (!bug) DataCopyPad(scratch[own], b, row);
        Sync<HardEvent::MTE3_MTE2>();
        DataCopyPad(a, scratch[own], row, noPad);
        Sync<HardEvent::MTE2_MTE3>();
        DataCopyPad(y[own], a, row);
    } else if (TILING_KEY_IS(19)) {  // Exp: missing sync: DataCopyPad in at .* the flag MTE2_V
        DataCopyPad(a, x[own], row, noPad);
        Sync<HardEvent::MTE2_V>(bug);
        Exp(b, a, 64);
    } else if (TILING_KEY_IS(20)) {  // DataCopyPad in: missing sync: Exp at .* the flag V_MTE2
        Exp(b, a, 64);
        Sync<HardEvent::V_MTE2>(bug);
        DataCopyPad(a, x[own], row, noPad);
    } else if (TILING_KEY_IS(21)) {  // DataCopyPad out: missing sync: Exp at .* the flag V_MTE3
        if (bug) SetFlag<HardEvent::V_MTE3>(0);
        Exp(b, a, 64);
        if (!bug) SetFlag<HardEvent::V_MTE3>(0);
        WaitFlag<HardEvent::V_MTE3>(0);
        DataCopyPad(y[own], b, row);
    } else if (TILING_KEY_IS(22)) {  // Duplicate: missing sync: DataCopyPad out at .* the flag MTE3_V
        DataCopyPad(y[own], b[64], row);
        Duplicate(b, 0.0f, bug ? 65 : 64);
    } else if (TILING_KEY_IS(23)) {  // DataCopyPad in: missing sync: .* PipeBarrier<PIPE_MTE2>
        DataCopyPad(a, x, row, noPad);
        if (!bug) PipeBarrier<PIPE_MTE2>();
        DataCopyPad(a, x[64], row, noPad);
    } else if (TILING_KEY_IS(24)) {  // DataCopyPad in: missing sync: .* bytes of y; .* MTE3_MTE2
        DataCopyPad(y[own], b, row);
        // The way round by the vector pipe orders them as well.
        Sync<HardEvent::MTE3_V>(bug);
        Sync<HardEvent::V_MTE2>();
        DataCopyPad(a, y[own], row, noPad);
    } else if (TILING_KEY_IS(25)) {  // SetFlag: unpaired flag
        SetFlag<HardEvent::V_MTE2>(1);
        if (!bug) WaitFlag<HardEvent::V_MTE2>(1);
    } else if (TILING_KEY_IS(26)) {  // SetFlag: doubled flag: V_MTE3 1
        SetFlag<HardEvent::V_MTE3>(1);
        SetFlag<HardEvent::V_MTE3>(bug ? 1 : 2);
        for (int id = 1; id <= 2; ++id) WaitFlag<HardEvent::V_MTE3>(id);
    } else if (TILING_KEY_IS(27)) {  // WaitFlag: deadlock: nothing has set MTE2_V 3
        SetFlag<HardEvent::MTE2_V>(2);
        WaitFlag<HardEvent::MTE2_V>(bug ? 3 : 2);
    } else if (TILING_KEY_IS(28)) {  // deadlock: AllocTensor waits for a buffer
        for (int i = 0; i < 2 + bug; ++i) queue.AllocTensor<float>();
    } else if (TILING_KEY_IS(29)) {  // queue misuse: EnQue past the queue's depth
        for (int i = 0; i < 1 + bug; ++i) queue.EnQue(queue.AllocTensor<float>());
        queue.DeQue<float>();
    } else if (TILING_KEY_IS(30)) {  // queue misuse: DeQue from an empty queue
        if (!bug) queue.EnQue(queue.AllocTensor<float>());
        queue.DeQue<float>();
    } else if (TILING_KEY_IS(31)) {  // queue misuse: the tensor did not come from this queue
        LocalTensor<float> tensor = queue.AllocTensor<float>();
        for (int i = 0; i < 1 + bug; ++i) queue.FreeTensor(tensor);
    } else if (TILING_KEY_IS(32)) {  // DataCopyPad out: race between cores: core 0 uses the same bytes of y
        DataCopyPad(y[own > 0 ? own - bug : 0], b, row);
    } else if (TILING_KEY_IS(33)) {  // DataCopyPad out: race between cores: core 0 .* in DataCopyPad in
        if (own == 0) DataCopyPad(a, y[bug ? 64 : 0], row, noPad);
        if (own > 0) DataCopyPad(y[own], b, row);
    } else if (TILING_KEY_IS(34)) {  // SetValue: scalar write to global memory
        bug ? y.SetValue(own, 1.0f) : b.SetValue(0, 1.0f);
    } else if (TILING_KEY_IS(35)) {  // Gather: buffer overflow: src0
        Duplicate(fresh.ReinterpretCast<int32_t>(), bug ? 1024 : 1020, 8);
        Gather(a, b, fresh.ReinterpretCast<uint32_t>(), 0, 8);
    }
}
