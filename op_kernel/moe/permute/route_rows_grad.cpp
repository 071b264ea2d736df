// dweights[s] = the sum of row sources[s] of partials [slots, count], or zero if slot s has no row.
//
// Each vector core takes a slice of the slots, a window at a time.
#include "../../common/vector/id_list.h"
#include "../../common/vector/stream.h"
#include "tiling.h"

extern "C" __global__ __aicore__ void mindspeed_route_rows_grad(GM_ADDR sources, GM_ADDR partials, GM_ADDR dweights,
                                                                GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RouteGradTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    constexpr uint32_t kWindow = 240;
    const TileShape shape{1, kWindow, kWindow, 1};
    const IdList rows{sources, sizeof(int32_t)};
    const Matrix partialsIn{partials, plan.partials, kFloat32};
    TileWriter dweightsOut(pipe, {dweights, plan.slots, plan.weightType}, shape);
    const Floats terms = AllocateFloats(pipe, kWindow * kRepeatFloats);
    const Floats sums = AllocateTile(pipe, shape), total = AllocateTile(pipe, shape);

    for (TileWalk walk(shape, {0, 1}, CoreSlice(plan.slots)); !walk.Done(); walk.Advance()) {
        const Tile window = walk.Current();
        const int32_t count = window.cols;
        AscendC::Duplicate(total, 0.0f, count);
        for (int64_t first = 0; first < plan.partials; first += kRepeatFloats) {
            const uint32_t lanes = Least<int64_t>(plan.partials - first, kRepeatFloats);
            AscendC::Duplicate(terms, 0.0f, count * kRepeatFloats);
            Order<AscendC::HardEvent::V_MTE2>();
            for (int32_t i = 0; i < count; ++i) {
                const Tile row{rows.Below(plan.slots, window.col + i), first, 1, lanes, kRepeatFloats};
                if (row.row >= 0) partialsIn.CopyIn(terms[i * kRepeatFloats].ReinterpretCast<uint8_t>(), row);
            }
            Order<AscendC::HardEvent::MTE2_V>();
            AscendC::WholeReduceSum(sums, terms, static_cast<int32_t>(lanes), count, 1, 1, 8);
            AscendC::Add(total, total, sums, count);
        }
        dweightsOut.Put(total, window);
    }
}
