// A = beta (K K^T) D below the diagonal, and 0 elsewhere, for callers that put the rule together themselves.
// g is G already, and A goes to the place of o.
#pragma once

#include "pipeline.h"

namespace mindspeed_ops {

struct KeyProducts {
    static constexpr uint32_t kPhases = 1;

    // A task is all the value heads of one key head, which share its products.
    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kAny, plan.chunk, plan.valueHeads, plan.valueHeads / plan.keyHeads};
    }

    __aicore__ __inline__ static void Begin(Workbench& bench, const Task& task, const TokenValues& tokens) {
        const DeltaPlan& plan = task.plan;
        bench.ReadColumn(tokens.sum, task.OfHead(plan.values.g, 1, plan.gType), task.Rows(), 0.0f);
        bench.ReadColumn(tokens.beta, task.OfHead(plan.values.beta, 1, plan.betaType), task.Rows(), 1.0f);
    }

    template <typename Cube>
    __aicore__ __inline__ static void Multiply(Cube& cube, const Task& task, uint32_t) {
        if (!task.OpensGroup()) return;
        cube.Multiply({task.Square(0)}, task.Rows(), task.Rows(),
                      {Plain(task.K()), Transposed(task.K()), task.plan.keyDim});
    }

    // Leaves D in bench.a. Below its diagonal, bench.b is left holding sign times A.
    __aicore__ __inline__ static void Form(Workbench& bench, const Task& task, const TokenValues& tokens, float sign) {
        const Tile square = Square(task.Rows());
        bench.Decay(bench.a, tokens.sum, square);
        bench.io.Read(bench.b, task.Square(0), square);
        bench.Times(bench.b, bench.a, square);
        bench.first.Set(tokens.beta, sign);
        Scale(bench.b, bench.first.Of(square), square);
    }

    __aicore__ __inline__ static void Finish(Workbench& bench, const Task& task, const TokenValues& tokens, uint32_t) {
        const DeltaPlan& plan = task.plan;
        const Tile square = Square(task.Rows());
        Form(bench, task, tokens, 1.0f);
        AscendC::Duplicate(bench.c, 0.0f, square.Count());
        Sweep<Arithmetic::kMul>(Full(bench.c, square), Full(bench.b, square), Full(bench.triangle.Below(), square),
                                square);
        bench.io.Write(task.OfHead(plan.values.o, plan.chunk, plan.oType), bench.c,
                       {0, 0, task.Rows(), plan.chunk, kSquareSide});
    }
};

}  // namespace mindspeed_ops
