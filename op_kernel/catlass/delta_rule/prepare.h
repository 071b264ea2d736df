// All that a chunk needs and that does not depend on the state, for every chunk at once:
//
//   P = scale ((Q K^T) D) T        W = (delta T)^T K
//
// With repeated keys, T has large entries that cancel in these products. So it and (Q K^T) D enter them as two 16-bit
// parts each, and the forward never rounds T R, as the usual form of the rule does.
#pragma once

#include "key_products.h"

namespace mindspeed_ops {

struct Prepare {
    static constexpr uint32_t kPhases = 2;
    enum : uint32_t { kKK, kQK, kDecayedQK, kDecayedQKLow, kHigh, kLow, kDecayedHigh, kDecayedLow };

    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) { return KeyProducts::Order(plan); }

    __aicore__ __inline__ static void Begin(Workbench& bench, const Task& task, const TokenValues& tokens) {
        // exp of this is below any float's precision. A lower g would cost the differences of G theirs.
        constexpr float kLeastG = -100.0f;
        KeyProducts::Begin(bench, task, tokens);
        AscendC::Maxs(bench.row, tokens.sum, kLeastG, kDeltaChunk);
        bench.triangle.SumsUpTo(tokens.sum, bench.row, bench.triangle.Lower(), bench.scratch, Square(task.Rows()));
        bench.io.Write(task.Gates(), tokens.sum, bench.GateRows(task, 0, 2));
        if (task.StartsFromZero() && task.chunk.token == 0 && task.chunk.head == 0)
            bench.Copy(task.State(), {nullptr, 0, kAbsent}, task.plan.keyDim, task.plan.valueDim);
    }

    template <typename Cube>
    __aicore__ __inline__ static void Multiply(Cube& cube, const Task& task, uint32_t phase) {
        const uint32_t n = task.Rows();
        const uint32_t keyDim = task.plan.keyDim;
        if (phase == 0) {
            if (!task.OpensGroup()) return;
            KeyProducts::Multiply(cube, task, phase);
            return cube.Multiply({task.Square(kQK)}, n, n, {Plain(task.Q()), Transposed(task.K()), keyDim});
        }
        const Factor decayed = Plain(task.NarrowSquare(kDecayedQK));
        const Term scores[] = {{decayed, Transposed(High(task)), n},
                               {decayed, Transposed(task.NarrowSquare(kLow)), n},
                               {Plain(task.NarrowSquare(kDecayedQKLow)), Transposed(High(task)), n}};
        cube.Multiply({task.Scores()}, n, n, scores);
        const Term writes[] = {{Plain(task.NarrowSquare(kDecayedHigh)), Plain(task.K()), n},
                               {Plain(task.NarrowSquare(kDecayedLow)), Plain(task.K()), n}};
        cube.Multiply({task.Writes()}, n, keyDim, writes);
    }

    __aicore__ __inline__ static void Finish(Workbench& bench, const Task& task, const TokenValues& tokens,
                                             uint32_t phase) {
        if (phase > 0) return;
        const Tile square = Square(task.Rows());
        bench.SetDelta(task, tokens);
        KeyProducts::Form(bench, task, tokens, -1.0f);
        bench.io.Read(bench.c, task.Square(kQK), square);
        bench.Times(bench.a, bench.c, square);
        AscendC::Muls(bench.a, bench.a, task.plan.scale, square.Count());
        WriteInParts(bench, task.NarrowSquare(kDecayedQK), task.NarrowSquare(kDecayedQKLow), square);

        bench.triangle.InvertTransposed(bench.a, bench.b, bench.scratch, square);
        WriteInParts(bench, High(task), task.NarrowSquare(kLow), square);
        Scale(bench.a, EachRow(tokens.delta), square);
        WriteInParts(bench, task.NarrowSquare(kDecayedHigh), task.NarrowSquare(kDecayedLow), square);
    }

private:
    // The backward keeps it.
    __aicore__ __inline__ static Matrix High(const Task& task) {
        return task.plan.inverse != 0 ? task.Inverse() : task.NarrowSquare(kHigh);
    }

    __aicore__ __inline__ static void WriteInParts(Workbench& bench, const Matrix& high, const Matrix& low,
                                                   const Tile& square) {
        bench.io.Write(high, bench.a, square, &bench.c);
        AscendC::Sub(bench.c, bench.a, bench.c, square.Count());
        bench.io.Write(low, bench.c, square);
    }
};

}  // namespace mindspeed_ops
