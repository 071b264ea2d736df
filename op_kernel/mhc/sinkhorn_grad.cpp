// The gradients of a hyper-connection's mixes, alpha and bias, on the vector cores. sinkhorn_grad.h has the maths.
//
// Each core takes a slice of the tokens, and writes its own row of both sums.
#include "sinkhorn_grad.h"

extern "C" __global__ __aicore__ void mindspeed_sinkhorn_grad(GM_ADDR mixes, GM_ADDR alpha, GM_ADDR bias, GM_ADDR dpre,
                                                              GM_ADDR dpost, GM_ADDR dcomb, GM_ADDR dmixes,
                                                              GM_ADDR dalpha, GM_ADDR dbias, GM_ADDR workspace,
                                                              GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::SinkhornTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    LaneIo io(pipe, plan.sinkhorn.mixes);
    SinkhornGrad sinkhorn(pipe, plan.sinkhorn, alpha, bias);
    const Floats values = AllocateFloats(pipe, plan.sinkhorn.mixes * kTokenLanes);
    const Floats gradient = AllocateFloats(pipe, plan.sinkhorn.mixes * kTokenLanes);
    GM_ADDR upstream[] = {dpre, dpost, dcomb};

    for (Range left = CoreSlice(plan.tokens); !left.Empty(); left.begin += kTokenLanes) {
        const Range tokens = FirstLanes(left);
        io.Read(values, {mixes, plan.sinkhorn.mixes, plan.type}, tokens);
        for (uint32_t group = 0; group < sinkhorn.Groups(); ++group)
            io.Read(sinkhorn.Part(gradient, group), {upstream[group], sinkhorn.Width(group), plan.weightTypes[group]},
                    tokens);
        sinkhorn.Differentiate(gradient, values, io.Spare(0), static_cast<uint32_t>(tokens.Size()));
        io.Write({dmixes, plan.sinkhorn.mixes, plan.type}, gradient, tokens);
    }
    sinkhorn.StoreTotals(dalpha, dbias, AscendC::GetBlockIdx());
}
