// Carries the state through a sequence, a chunk at a time:
//
//   R = beta (V - gamma K S)        S' = gamma[last] S + W^T R
//
// The running state is floats in the workspace, so any K and V fit. The vector core decays it and leaves a 16-bit
// copy for the products, and the cube adds to it.
#pragma once

#include "pipeline.h"

namespace mindspeed_ops {

// Of both scans. It takes the panels from this one on: at most four, and two more for a 16-bit copy.
constexpr uint32_t kStatePanel = 3;

__aicore__ __inline__ Matrix RunningState(const Task& task) {
    return task.Panel(kStatePanel, task.plan.valueDim);
}

__aicore__ __inline__ void CopyState(Workbench& bench, const Task& task, const Matrix& dst, const Matrix& src) {
    if (dst.Present()) bench.Copy(dst, src, task.plan.keyDim, task.plan.valueDim);
}

struct Scan {
    static constexpr uint32_t kPhases = 2;

    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kForward, kDeltaChunk, plan.valueHeads, 1, plan.values.finalState != 0};
    }

    __aicore__ __inline__ static void Begin(Workbench& bench, const Task& task, const TokenValues& tokens) {
        if (task.Rows() == 0) return;
        const Matrix source = task.chunk.first ? Initial(task) : RunningState(task);
        bench.ReadGates(task, tokens);
        const float decay = tokens.gamma.GetValue(task.Rows() - 1);
        for (TileWalk walk = bench.Bands(task.plan.keyDim, task.plan.valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            bench.io.ReadOrZero(bench.a, source, band);
            if (source.Present()) bench.io.Write(task.State(), bench.a, band);
            if (!GoesOn(task)) continue;
            AscendC::Muls(bench.a, bench.a, decay, band.Count());
            bench.io.Write(RunningState(task), bench.a, band);
        }
    }

    template <typename Cube>
    __aicore__ __inline__ static void Multiply(Cube& cube, const Task& task, uint32_t phase) {
        const DeltaPlan& plan = task.plan;
        if (phase == 0) {
            cube.Multiply({task.Panel(0, plan.valueDim)}, task.Rows(), plan.valueDim,
                          {Plain(task.K()), Plain(task.State()), plan.keyDim});
        } else if (GoesOn(task)) {
            cube.Multiply({RunningState(task), true}, plan.keyDim, plan.valueDim,
                          {Transposed(task.Writes()), Plain(task.Residuals()), task.Rows()});
        }
    }

    __aicore__ __inline__ static void Finish(Workbench& bench, const Task& task, const TokenValues& tokens,
                                             uint32_t phase) {
        const DeltaPlan& plan = task.plan;
        if (phase == 1) {
            if (task.chunk.last)
                CopyState(bench, task, task.SequenceState(plan.values.finalState),
                          task.Rows() > 0 ? RunningState(task) : Initial(task));
            return;
        }
        bench.first.Set(tokens.gamma, -1.0f);
        bench.second.Set(tokens.beta);
        for (TileWalk walk = bench.Bands(task.Rows(), plan.valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            bench.io.Read(bench.a, task.V(), band);
            bench.io.Read(bench.b, task.Panel(0, plan.valueDim), band);
            Sweep<Arithmetic::kMulAdd>(Full(bench.a, band), Full(bench.b, band), bench.first.Of(band), band);
            Scale(bench.a, bench.second.Of(band), band);
            bench.io.Write(task.Residuals(), bench.a, band);
        }
    }

private:
    __aicore__ __inline__ static Matrix Initial(const Task& task) {
        return task.SequenceState(task.plan.values.initialState);
    }

    // Whether anything needs S'.
    __aicore__ __inline__ static bool GoesOn(const Task& task) {
        return !task.chunk.last || task.plan.values.finalState != 0;
    }
};

}  // namespace mindspeed_ops
