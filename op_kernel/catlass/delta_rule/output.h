// O = scale gamma Q S + P R, for every chunk at once.
#pragma once

#include "pipeline.h"

namespace mindspeed_ops {

struct ChunkOutput {
    static constexpr uint32_t kPhases = 1;

    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kAny, kDeltaChunk, plan.valueHeads};
    }

    __aicore__ __inline__ static void Begin(Workbench& bench, const Task& task, const TokenValues& tokens) {
        bench.ReadGates(task, tokens, 1);
    }

    template <typename Cube>
    __aicore__ __inline__ static void Multiply(Cube& cube, const Task& task, uint32_t) {
        const uint32_t n = task.Rows();
        const uint32_t valueDim = task.plan.valueDim;
        cube.Multiply({task.Panel(0, valueDim)}, n, valueDim, {Plain(task.Q()), Plain(task.State()), task.plan.keyDim});
        cube.Multiply({task.Panel(1, valueDim)}, n, valueDim, {Plain(task.Scores()), Plain(task.Residuals()), n});
    }

    __aicore__ __inline__ static void Finish(Workbench& bench, const Task& task, const TokenValues& tokens, uint32_t) {
        const DeltaPlan& plan = task.plan;
        bench.first.Set(tokens.gamma, plan.scale);
        for (TileWalk walk = bench.Bands(task.Rows(), plan.valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            bench.io.Read(bench.a, task.Panel(0, plan.valueDim), band);
            bench.io.Read(bench.b, task.Panel(1, plan.valueDim), band);
            Sweep<Arithmetic::kMulAdd>(Full(bench.b, band), Full(bench.a, band), bench.first.Of(band), band);
            bench.io.Write(task.Valued(plan.values.o), bench.b, band);
        }
    }
};

}  // namespace mindspeed_ops
