// pre, post and comb from a hyper-connection's mixes, on the vector cores. sinkhorn.h has the maths.
//
// Each core takes a slice of the tokens.
#include "sinkhorn.h"

extern "C" __global__ __aicore__ void mindspeed_sinkhorn(GM_ADDR mixes, GM_ADDR alpha, GM_ADDR bias, GM_ADDR pre,
                                                         GM_ADDR post, GM_ADDR comb, GM_ADDR workspace,
                                                         GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SinkhornTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    LaneIo io(pipe, plan.sinkhorn.mixes);
    Sinkhorn sinkhorn(pipe, plan.sinkhorn, alpha, bias);
    const Floats values = AllocateFloats(pipe, plan.sinkhorn.mixes * kTokenLanes);
    GM_ADDR results[] = {pre, post, comb};

    for (Range left = CoreSlice(plan.tokens); !left.Empty(); left.begin += kTokenLanes) {
        const Range tokens = FirstLanes(left);
        io.Read(values, {mixes, plan.sinkhorn.mixes, plan.type}, tokens);
        sinkhorn.Compute(values);
        for (uint32_t group = 0; group < sinkhorn.Groups(); ++group)
            io.Write({results[group], sinkhorn.Width(group), plan.type}, sinkhorn.Weights(group), tokens);
    }
}
