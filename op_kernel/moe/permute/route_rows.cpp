// Gives each slot its row, as placer.h describes, and lists what each row stands for. No token is copied:
//
//   row_tokens[rows[s]] = s / k,    row_weights[rows[s]] = weights[s], as a float
//
// Each vector core takes a slice of the chunks.
#include "../experts/routes.h"
#include "placer.h"

extern "C" __global__ __aicore__ void mindspeed_route_rows(GM_ADDR weights, GM_ADDR chunkRows, GM_ADDR sources,
                                                           GM_ADDR rowTokens, GM_ADDR rowWeights, GM_ADDR counts,
                                                           GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::RouteTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const Chunks chunks{plan.layout, chunkRows};
    SlotPlacer placer(pipe, chunks, nullptr);
    RouteWeights weightsIn(pipe, weights, plan.layout.slots, plan.weightType);
    // A copy starts on a block, so each value that it takes fills one.
    const Floats tokens = AllocateFloats(pipe, kRouteWindow),
                 tokenBlocks = AllocateFloats(pipe, kRouteWindow * kBlockFloats);
    const Matrix tokensOut{rowTokens, 1, kFloat32}, weightsOut{rowWeights, 1, kFloat32};

    const Range own = CoreSlice(plan.layout.chunks);
    placer.StartAt(own.begin);
    if (own.begin == 0 && plan.layout.binnedExperts > 0) placer.WriteCounts(counts, plan.layout.binnedExperts);
    for (int64_t chunk = own.begin; chunk < own.end && plan.layout.slots > 0; ++chunk) {
        const Range slots = chunks.SlotsOf(chunk);
        const Integers placed = placer.Place(chunk, nullptr, sources);
        for (int64_t first = slots.begin; first < slots.end; first += kRouteWindow) {
            const Range window = slots.Within({first, first + kRouteWindow});
            const Integers numbers = tokens.ReinterpretCast<int32_t>();
            Order<AscendC::HardEvent::MTE3_V>();
            const Floats weightBlocks = weightsIn.Blocks(window, window.end);
            FillSteps(numbers, 1, kRouteWindow);
            AscendC::Adds(numbers, numbers, static_cast<int32_t>(first / plan.k), kRouteWindow);
            Spread(tokenBlocks, tokens, {0, 0, kRouteWindow, 1, 1});
            Order<AscendC::HardEvent::V_MTE3>();
            int64_t token = 0, choice = first % plan.k;
            for (int64_t slot = first; slot < window.end; ++slot) {
                const int64_t source = placed.GetValue(slot - slots.begin);
                const Tile entry{source < 0 ? -1 - source : source, 0, 1, 1, kBlockFloats};
                tokensOut.CopyOut(tokenBlocks[token * kBlockFloats].ReinterpretCast<uint8_t>(), entry);
                weightsOut.CopyOut(weightBlocks[(slot - first) * kBlockFloats].ReinterpretCast<uint8_t>(), entry);
                if (++choice < plan.k) continue;
                choice = 0;
                ++token;
            }
        }
    }
}
