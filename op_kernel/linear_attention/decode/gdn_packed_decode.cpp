// One token of the gated delta rule for each row, on the vector cores. A row of qkv is all its q, its k, and its v.
// For each value head, with S [K, V] in the row's slot of the pool, and q and k normalised:
//
//   beta = sigmoid(b)        g = -exp(A_log) * softplus(a + dt_bias)
//   S = exp(g) * S           S += k (x) beta * (v - S^T k)              o = S^T q / sqrt(K)
//
// The states are nearly all of the traffic. Each is read and written once, while the one beside it takes its step.
#include "recurrence.h"

extern "C" __global__ __aicore__ void mindspeed_gdn_packed_decode(GM_ADDR state, GM_ADDR qkv, GM_ADDR b, GM_ADDR a,
                                                                  GM_ADDR aLog, GM_ADDR dtBias, GM_ADDR stateIndices,
                                                                  GM_ADDR stateOut, GM_ADDR o, GM_ADDR workspace,
                                                                  GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RecurrenceTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::Recurrence<false> kernel(pipe, plan, {qkv, qkv, qkv, a, b, aLog, dtBias, o},
                                            {state, stateOut, nullptr, stateIndices});
    kernel.Run();
}
