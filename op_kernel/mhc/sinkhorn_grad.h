// The gradients of a hyper-connection's weights, through every step of the iteration.
//
// A step y = x / s has dx = (dy - the sum along its line of dy * y) / s. Only the sums s are kept: x is y * s again.
#pragma once

#include "sinkhorn.h"

namespace mindspeed_ops {

class SinkhornGrad : public Sinkhorn {
public:
    __aicore__ __inline__ SinkhornGrad(AscendC::TPipe& pipe, const SinkhornLayout& layout, GM_ADDR alpha, GM_ADDR bias)
        : Sinkhorn(pipe, layout, alpha, bias),
          history_(AllocateFloats(pipe, kHistoryRepeats * kTokenLanes)),
          totals_(AllocateFloats(pipe, 2 * kMaxMixes)) {
        AscendC::Duplicate(totals_, 0.0f, 2 * kMaxMixes);
    }

    // Turns the weights' gradients into that of the mixes, and leaves Weights(kPre). `products` is scratch of their
    // size.
    __aicore__ __inline__ void Differentiate(const Floats& gradient, const Floats& mixes, const Floats& products,
                                             uint32_t tokens) {
        const Floats dcomb = Part(gradient, Groups() == 1 ? kPre : kComb);
        // The steps are undone in stretches that fit the history, each after a run up to its end.
        for (int64_t end = steps_;; end -= kHistoryRepeats / n_) {
            Begin(mixes);
            if (end <= 0) break;
            UndoSteps(dcomb, products, {Greatest<int64_t>(end - kHistoryRepeats / n_, 0), end});
        }
        if (Groups() > 1) {
            SubtractDots(dcomb, products, Rows());
            AscendC::Mul(dcomb, dcomb, Weights(kComb), Count(kComb));
            AscendC::Muls(Part(gradient, kPost), Part(gradient, kPost), 2.0f, Count(kPost));
        }
        TimesSigmoidSlope(gradient, weights_, products, sums_, Count(kPre) * (Groups() == 1 ? 1 : 2), 1.0f);
        FinishPre();

        AddToTotals(totals_, gradient, tokens);
        AscendC::Mul(products, gradient, mixes, all_.Count());
        AddToTotals(totals_[kMaxMixes], products, tokens);
        Scale(gradient, PerRow(alphas_), all_);
    }

    // Writes this core's row of the partial gradients of alpha and bias.
    __aicore__ __inline__ void StoreTotals(GM_ADDR dalpha, GM_ADDR dbias, int64_t row) {
        for (uint32_t group = 0; group < Groups(); ++group) {
            float total = 0.0f;
            for (uint32_t i = 0; i < Width(group); ++i) total += totals_.GetValue(kMaxMixes + group * n_ + i);
            sums_.SetValue(group, total);
        }
        Store({dalpha, Groups(), kFloat32}, sums_, {row, 0, 1, Groups(), kPitchMultiple}, history_);
        Store({dbias, all_.rows, kFloat32}, totals_, {row, 0, 1, all_.rows, kMaxMixes}, history_);
    }

private:
    // All the sums of 20 iterations over 4 streams.
    static constexpr uint32_t kHistoryRepeats = 160;

    __aicore__ __inline__ void UndoSteps(const Floats& dcomb, const Floats& products, const Range& steps) {
        const Floats comb = Weights(kComb);
        AscendC::Adds(comb, comb, eps_, Count(kComb));
        for (int64_t step = 0; step < steps.end; ++step)
            Normalise(history_[Greatest<int64_t>(step - steps.begin, 0) * Count(kPre)], AxisOf(step), eps_);
        for (int64_t step = steps.end - 1; step >= steps.begin; --step) {
            const Floats sums = history_[(step - steps.begin) * Count(kPre)];
            SubtractDots(dcomb, products, AxisOf(step));
            Apply<Arithmetic::kDiv>(dcomb, sums, AxisOf(step));
            Apply<Arithmetic::kMul>(comb, sums, AxisOf(step));
        }
    }

    __aicore__ __inline__ void SubtractDots(const Floats& dcomb, const Floats& products, const Axis& axis) {
        AscendC::Mul(products, dcomb, Weights(kComb), Count(kComb));
        Reduce<Arithmetic::kAdd>(sums_, products, axis, 0.0f);
        Apply<Arithmetic::kSub>(dcomb, sums_, axis);
    }

    __aicore__ __inline__ void AddToTotals(const Floats& totals, const Floats& lanes, uint32_t tokens) {
        SumLanes(sums_, lanes, all_.rows, tokens);
        AscendC::Add(totals, totals, sums_, static_cast<int32_t>(all_.rows));
    }

    const Floats history_;
    // For each mix, this holds the sums over the tokens of dz, and then of dz * mix.
    const Floats totals_;
};

}  // namespace mindspeed_ops
