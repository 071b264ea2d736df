// Carries the state's gradient back through a sequence:
//
//   dR = P^T dO + W dS'        dV = beta dR        dS = gamma[last] dS' + Q^T (scale gamma dO) - K^T (gamma dV)
//
// dS' is never stored for each chunk. What the last stage needs of it is worked out here: R dS'^T, and
// gamma[last] sum(S dS'), which every g of the chunk gets.
#pragma once

#include "scan.h"

namespace mindspeed_ops {

struct ReverseScan {
    static constexpr uint32_t kPhases = 2;
    enum Panel : uint32_t { kDR, kScaledDO, kScaledDV, kNarrowState = kStatePanel + kMaxDeltaDim / kDeltaChunk };

    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kBackward, kDeltaChunk, plan.valueHeads, 1, plan.gradients.initialState != 0};
    }

    __aicore__ __inline__ static void Begin(Workbench& bench, const Task& task, const TokenValues& tokens) {
        if (task.Rows() == 0) return;
        const Matrix source = task.chunk.last ? Final(task) : RunningState(task);
        bench.ReadGates(task, tokens);
        const float decay = tokens.gamma.GetValue(task.Rows() - 1);
        AscendC::Duplicate(bench.c, 0.0f, kSquareFloats);
        for (TileWalk walk = bench.Bands(task.plan.keyDim, task.plan.valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            bench.io.ReadOrZero(bench.a, source, band);
            bench.io.Write(Narrow(task, kNarrowState), bench.a, band);
            AscendC::Muls(bench.a, bench.a, decay, band.Count());
            if (GoesOn(task)) bench.io.Write(RunningState(task), bench.a, band);
            bench.io.Read(bench.b, task.State(), band);
            Sweep<Arithmetic::kMulAdd>(Full(bench.c, band), Full(bench.a, band), Full(bench.b, band), band);
        }
        RowSums(bench.row, bench.c, Square(kSquareSide));
        // With a stride of 0, every repeat sums the same row.
        AscendC::WholeReduceSum(tokens.dg, bench.row, kSquareSide, kDeltaChunk, 1, 1, 0);
        bench.io.Write(task.Gates(), tokens.dg, bench.GateRows(task, 2, 1));
    }

    template <typename Cube>
    __aicore__ __inline__ static void Multiply(Cube& cube, const Task& task, uint32_t phase) {
        const DeltaPlan& plan = task.plan;
        const uint32_t n = task.Rows();
        const Matrix dState = Narrow(task, kNarrowState);
        if (phase == 0) {
            const Term terms[] = {{Transposed(task.Scores()), Plain(task.DO()), n},
                                  {Plain(task.Writes()), Plain(dState), plan.keyDim}};
            return cube.Multiply({task.Panel(kDR, plan.valueDim)}, n, plan.valueDim, terms);
        }
        const Term terms[] = {{Transposed(task.Q()), Plain(Narrow(task, kScaledDO)), n},
                              {Transposed(task.K()), Plain(Narrow(task, kScaledDV)), n}};
        if (GoesOn(task)) cube.Multiply({RunningState(task), true}, plan.keyDim, plan.valueDim, terms);
        cube.Multiply({task.Writes()}, n, plan.keyDim, {Plain(task.Residuals()), Transposed(dState), plan.valueDim});
    }

    __aicore__ __inline__ static void Finish(Workbench& bench, const Task& task, const TokenValues& tokens,
                                             uint32_t phase) {
        const DeltaPlan& plan = task.plan;
        if (phase == 1) {
            if (task.chunk.first)
                CopyState(bench, task, task.SequenceState(plan.gradients.initialState),
                          task.Rows() > 0 ? RunningState(task) : Final(task));
            return;
        }
        bench.first.Set(tokens.beta);
        bench.second.Set(tokens.gamma, -1.0f);
        bench.third.Set(tokens.gamma, plan.scale);
        for (TileWalk walk = bench.Bands(task.Rows(), plan.valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            bench.io.Read(bench.a, task.Panel(kDR, plan.valueDim), band);
            bench.io.Write(task.DResiduals(), bench.a, band);
            Scale(bench.a, bench.first.Of(band), band);
            bench.io.Write(task.Valued(plan.gradients.v), bench.a, band);
            if (!GoesOn(task)) continue;
            Scale(bench.a, bench.second.Of(band), band);
            bench.io.Write(Narrow(task, kScaledDV), bench.a, band);
            bench.io.Read(bench.b, task.DO(), band);
            Scale(bench.b, bench.third.Of(band), band);
            bench.io.Write(Narrow(task, kScaledDO), bench.b, band);
        }
    }

private:
    __aicore__ __inline__ static Matrix Narrow(const Task& task, Panel panel) {
        return task.Panel(panel, task.plan.valueDim, task.plan.type);
    }
    __aicore__ __inline__ static Matrix Final(const Task& task) {
        return task.SequenceState(task.plan.gradients.finalState);
    }

    // Whether anything needs dS.
    __aicore__ __inline__ static bool GoesOn(const Task& task) { return !task.StartsFromZero(); }
};

}  // namespace mindspeed_ops
