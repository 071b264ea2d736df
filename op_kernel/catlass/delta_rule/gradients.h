// The gradients of q, k, g and beta, for every chunk at once. With U = T R:
//
//   M = scale (dO U^T) D            N = -beta (dR U^T) D, below the diagonal
//   dQ = scale gamma dO S^T + M K
//   dK = delta U dS'^T - beta gamma dR S^T + M^T Q + (N + N^T) K
//
// g[t] gets each term whose decay spans token t. Summing just those, and not differences of q.dq and k.dk, keeps dg
// right when strong decay makes it tiny. A task is all the value heads of one key head, which add up in floats.
#pragma once

#include "pipeline.h"

namespace mindspeed_ops {

struct ChunkGradients {
    static constexpr uint32_t kPhases = 3;
    enum Panel : uint32_t { kDOS, kDRS, kUDS, kU, kDQ, kDK };
    enum : uint32_t { kQK, kKK, kDOU, kDRU, kMSum, kNSum, kM, kN };

    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kAny, kDeltaChunk, plan.valueHeads, plan.valueHeads / plan.keyHeads};
    }

    __aicore__ __inline__ static void Begin(Workbench& bench, const Task& task, const TokenValues& tokens) {
        bench.ReadGates(task, tokens, kDeltaGateRows);
    }

    template <typename Cube>
    __aicore__ __inline__ static void Multiply(Cube& cube, const Task& task, uint32_t phase) {
        const uint32_t n = task.Rows();
        const uint32_t keyDim = task.plan.keyDim;
        const uint32_t valueDim = task.plan.valueDim;
        const Matrix u = task.Panel(kU, valueDim, task.plan.type);
        if (phase == 0) {
            cube.Multiply({u}, n, valueDim, {Transposed(task.Inverse()), Plain(task.Residuals()), n});
            cube.Multiply({Keyed(task, kDOS)}, n, keyDim, {Plain(task.DO()), Transposed(task.State()), valueDim});
            cube.Multiply({Keyed(task, kDRS)}, n, keyDim,
                          {Plain(task.DResiduals()), Transposed(task.State()), valueDim});
            cube.Multiply({Keyed(task, kUDS)}, n, keyDim, {Transposed(task.Inverse()), Plain(task.Writes()), n});
        } else if (phase == 1) {
            cube.Multiply({task.Square(kDOU)}, n, n, {Plain(task.DO()), Transposed(u), valueDim});
            cube.Multiply({task.Square(kDRU)}, n, n, {Plain(task.DResiduals()), Transposed(u), valueDim});
            if (!task.OpensGroup()) return;
            cube.Multiply({task.Square(kQK)}, n, n, {Plain(task.Q()), Transposed(task.K()), keyDim});
            cube.Multiply({task.Square(kKK)}, n, n, {Plain(task.K()), Transposed(task.K()), keyDim});
        } else if (task.ClosesGroup()) {
            const Factor k = Plain(task.K());
            cube.Multiply({Keyed(task, kDQ), true}, n, keyDim, {Plain(task.NarrowSquare(kM)), k, n});
            const Term terms[] = {{Transposed(task.NarrowSquare(kM)), Plain(task.Q()), n},
                                  {Plain(task.NarrowSquare(kN)), k, n},
                                  {Transposed(task.NarrowSquare(kN)), k, n}};
            cube.Multiply({Keyed(task, kDK), true}, n, keyDim, terms);
        }
    }

    __aicore__ __inline__ static void Finish(Workbench& bench, const Task& task, const TokenValues& tokens,
                                             uint32_t phase) {
        if (phase == 0) {
            ThroughQueries(bench, task, tokens);
            ThroughKeys(bench, task, tokens);
        } else if (phase == 1) {
            WithinChunk(bench, task, tokens);
            WriteGates(bench, task, tokens);
        } else if (task.ClosesGroup()) {
            bench.Copy(task.Keyed(task.plan.gradients.q), Keyed(task, kDQ), task.Rows(), task.plan.keyDim);
            bench.Copy(task.Keyed(task.plan.gradients.k), Keyed(task, kDK), task.Rows(), task.plan.keyDim);
        }
    }

private:
    __aicore__ __inline__ static Matrix Keyed(const Task& task, Panel panel) {
        return task.Panel(panel, task.plan.keyDim);
    }

    // Adds `values` to what the earlier heads of the group have left in `sum`. It changes bench.b.
    __aicore__ __inline__ static void Accumulate(Workbench& bench, const Task& task, const Floats& values,
                                                 const Matrix& sum, const Matrix& dst, const Tile& tile) {
        if (task.OpensGroup()) return bench.io.Write(dst, values, tile);
        bench.io.Read(bench.b, sum, tile);
        bench.Plus(bench.b, values, tile);
        bench.io.Write(dst, bench.b, tile);
    }

    __aicore__ __inline__ static void AccumulateBand(Workbench& bench, const Task& task, Panel sum, const Tile& band) {
        Accumulate(bench, task, bench.a, Keyed(task, sum), Keyed(task, sum), band);
    }

    // The last head rounds the sum for the cube.
    __aicore__ __inline__ static void AccumulateSquare(Workbench& bench, const Task& task, const Floats& values,
                                                       uint32_t sum, uint32_t rounded) {
        const Matrix dst = task.ClosesGroup() ? task.NarrowSquare(rounded) : task.Square(sum);
        Accumulate(bench, task, values, task.Square(sum), dst, Square(task.Rows()));
    }

    // Starts dQ, and the gradient of G.
    __aicore__ __inline__ static void ThroughQueries(Workbench& bench, const Task& task, const TokenValues& tokens) {
        bench.first.Set(tokens.gamma, task.plan.scale);
        for (TileWalk walk = bench.Bands(task.Rows(), task.plan.keyDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            bench.io.Read(bench.a, Keyed(task, kDOS), band);
            Scale(bench.a, bench.first.Of(band), band);
            bench.io.Read(bench.b, task.Q(), band);
            RowDots(tokens.dSum[band.row], bench.a, bench.b, bench.scratch, band);
            AccumulateBand(bench, task, kDQ, band);
        }
    }

    // Starts dK and dbeta. What token j writes to S' decays by every g after it.
    __aicore__ __inline__ static void ThroughKeys(Workbench& bench, const Task& task, const TokenValues& tokens) {
        bench.SetDelta(task, tokens);
        bench.first.Set(tokens.gamma, -1.0f);
        bench.second.Set(tokens.beta);
        bench.third.Set(tokens.delta);
        for (TileWalk walk = bench.Bands(task.Rows(), task.plan.keyDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            bench.io.Read(bench.b, task.K(), band);
            bench.io.Read(bench.c, Keyed(task, kDRS), band);
            Scale(bench.c, bench.first.Of(band), band);
            RowDots(tokens.dBeta[band.row], bench.c, bench.b, bench.scratch, band);
            bench.io.Read(bench.a, Keyed(task, kUDS), band);
            Scale(bench.a, bench.third.Of(band), band);
            RowDots(bench.row[band.row], bench.a, bench.b, bench.scratch, band);
            Sweep<Arithmetic::kMulAdd>(Full(bench.a, band), Full(bench.c, band), bench.second.Of(band), band);
            AccumulateBand(bench, task, kDK, band);
        }
        AscendC::MulAddDst(tokens.dSum, tokens.dBeta, tokens.beta, kDeltaChunk);
        bench.triangle.SumsUpTo(bench.a, bench.row, bench.triangle.Below(), bench.scratch, Square(task.Rows()));
        AscendC::Add(tokens.dg, tokens.dg, bench.a, kDeltaChunk);

        for (TileWalk walk = bench.Bands(task.Rows(), task.plan.valueDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            bench.io.Read(bench.a, task.DResiduals(), band);
            bench.io.Read(bench.b, task.V(), band);
            RowDots(bench.row[band.row], bench.a, bench.b, bench.scratch, band);
        }
        AscendC::Add(tokens.dBeta, tokens.dBeta, bench.row, kDeltaChunk);
    }

    // M and N. A pair j < i adds to the gradient of G[i] and takes the same from that of G[j].
    __aicore__ __inline__ static void WithinChunk(Workbench& bench, const Task& task, const TokenValues& tokens) {
        const Tile square = Square(task.Rows());
        const Floats &decay = bench.scratch, &pairs = bench.c;
        bench.Decay(decay, tokens.sum, square);
        bench.io.Read(pairs, task.Square(kDOU), square);
        bench.Times(pairs, decay, square);
        AscendC::Muls(pairs, pairs, task.plan.scale, square.Count());
        AccumulateSquare(bench, task, pairs, kMSum, kM);

        bench.io.Read(bench.a, task.Square(kDRU), square);
        bench.Times(bench.a, decay, square);
        bench.Times(bench.a, bench.triangle.Below(), square);
        bench.io.Read(bench.b, task.Square(kQK), square);
        bench.Times(pairs, bench.b, square);
        bench.Times(pairs, bench.triangle.Below(), square);
        bench.io.Read(bench.b, task.Square(kKK), square);
        bench.Times(bench.b, bench.a, square);
        RowSums(bench.row, bench.b, square);
        AscendC::Sub(tokens.dBeta, tokens.dBeta, bench.row, kDeltaChunk);

        bench.first.Set(tokens.beta, -1.0f);
        Scale(bench.a, bench.first.Of(square), square);
        Sweep<Arithmetic::kMulAdd>(Full(pairs, square), Full(bench.b, square), bench.first.Of(square), square);
        AccumulateSquare(bench, task, bench.a, kNSum, kN);
        RowSums(bench.row, pairs, square);
        AscendC::Add(tokens.dSum, tokens.dSum, bench.row, kDeltaChunk);
        AscendC::Duplicate(bench.row, 0.0f, kDeltaChunk);
        AccumulateRows(bench.row, pairs, square);
        AscendC::Sub(tokens.dSum, tokens.dSum, bench.row, kDeltaChunk);
    }

    // g[t] is in every G from t on.
    __aicore__ __inline__ static void WriteGates(Workbench& bench, const Task& task, const TokenValues& tokens) {
        const DeltaPlan& plan = task.plan;
        const Tile square = Square(task.Rows());
        bench.first.Set(tokens.dSum);
        Sweep<Arithmetic::kMul>(Full(bench.a, square), Full(bench.triangle.Lower(), square), bench.first.Of(square),
                                square);
        AccumulateRows(tokens.dg, bench.a, square);
        bench.WriteColumn(task.OfHead(plan.gradients.g, 1, plan.gType), tokens.dg, task.Rows());
        bench.WriteColumn(task.OfHead(plan.gradients.beta, 1, plan.betaType), tokens.dBeta, task.Rows());
    }
};

}  // namespace mindspeed_ops
