// Kimi delta attention token by token, on the vector cores. For each sequence and value head, with a state S [K, V]:
//
//   S = diag(exp(g)) S        S += k (x) beta * (v - S^T k)        o = scale * S^T q
//
// First q and k may be normalised, g may pass through KDA's gate, and beta through a sigmoid.
#include "recurrence.h"

extern "C" __global__ __aicore__ void mindspeed_recurrent_kda(GM_ADDR q, GM_ADDR k, GM_ADDR v, GM_ADDR g, GM_ADDR beta,
                                                              GM_ADDR initialState, GM_ADDR cuSeqlens, GM_ADDR aLog,
                                                              GM_ADDR dtBias, GM_ADDR o, GM_ADDR finalState,
                                                              GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RecurrenceTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::Recurrence<true> kernel(pipe, plan, {q, k, v, g, beta, aLog, dtBias, o},
                                           {initialState, finalState, cuSeqlens, nullptr});
    kernel.Run();
}
