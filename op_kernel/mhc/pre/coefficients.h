// The backward's small values, on the vector cores. From the weights' gradients come dmixes, and with the norm's r:
//
//   c = r * dmixes        s = -r^2 * (dmixes . mixes) / W
//
// It writes c, and phi too, as the cube takes them, and pre and s as the factors of dx.
#pragma once

#include "../sinkhorn_grad.h"
#include "parts.h"

namespace mindspeed_ops {

struct Coefficients {
    __aicore__ __inline__ static void RunCube(AscendC::TPipe&, const MhcPlan&) {}

    __aicore__ __inline__ static void RunVector(AscendC::TPipe& pipe, const MhcPlan& plan) {
        const uint32_t mixCount = plan.sinkhorn.mixes;
        constexpr uint32_t kValues = kMaxMixes + 1;
        LaneIo io(pipe, kValues);
        SinkhornGrad sinkhorn(pipe, plan.sinkhorn, At(plan.alpha), At(plan.bias));
        const Floats mixes = AllocateFloats(pipe, kValues * kTokenLanes), norm = mixes[mixCount * kTokenLanes];
        const Floats gradient = AllocateFloats(pipe, kValues * kTokenLanes);
        const Floats factors = AllocateFloats(pipe, 2 * kTokenLanes), s = factors[kTokenLanes];
        const Floats& products = io.Spare(0);
        // It runs when the mixes are no longer needed.
        const Splitter splitter(mixCount, mixes, io.Spare(0), io.Spare(1));

        splitter.SplitPhi<true>(plan, gradient, kValues * kTokenLanes);
        for (Range left = VectorSlice(plan.tokens); !left.Empty(); left.begin += kTokenLanes) {
            const Range tokens = FirstLanes(left);
            const Tile tile = LaneTile(mixCount, tokens);
            Load(mixes, {At(plan.saved), plan.tokens, kFloat32}, LaneTile(mixCount + 1, tokens), products);
            for (uint32_t group = 0; group < sinkhorn.Groups(); ++group) {
                const Matrix upstream{At(plan.weights[group]), sinkhorn.Width(group),
                                      plan.weights[group] ? kFloat32 : kAbsent};
                io.Read(sinkhorn.Part(gradient, group), upstream, tokens);
            }
            sinkhorn.Differentiate(gradient, mixes, products, tile.cols);
            Scale(gradient, EachRow(norm), tile);

            AscendC::Mul(products, gradient, mixes, tile.Count());
            AscendC::Duplicate(s, 0.0f, kTokenLanes);
            AccumulateRows(s, products, tile);
            AscendC::Mul(s, s, norm, kTokenLanes);
            AscendC::Muls(s, s, -plan.meanFactor, kTokenLanes);
            for (uint32_t stream = 0; stream < plan.sinkhorn.streams; ++stream) {
                CopyFloats(factors, sinkhorn.Weights(kPre)[stream * kTokenLanes], kTokenLanes);
                Store(Matrix{At(plan.factors), plan.tokens, kFloat32}.From(2 * stream, 0), factors, LaneTile(2, tokens),
                      products);
            }
            splitter.StoreTerms(At(plan.cTerms), plan.tokens, gradient, tile, 1);
            if (plan.cParts != 0) splitter.StoreParts({At(plan.cParts), plan.tokens, plan.type}, gradient, tile);
        }
        sinkhorn.StoreTotals(At(plan.dalpha), At(plan.dbias), AscendC::GetBlockIdx());
    }
};

}  // namespace mindspeed_ops
