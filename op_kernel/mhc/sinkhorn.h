// The weights of a hyper-connection, from its mixes, in lanes. With z = alpha * mixes + bias in three groups:
//
//   pre = sigmoid(z) + eps        post = 2 * sigmoid(z)        comb = softmax(z along its rows) + eps
//
// Then comb is divided by its column sums and its row sums in turn, each plus eps, starting and ending with columns.
#pragma once

#include "../common/vector/activation.h"
#include "lanes.h"
#include "streams.h"

namespace mindspeed_ops {

enum WeightGroup : uint32_t { kPre, kPost, kComb };

class Sinkhorn {
public:
    __aicore__ __inline__ Sinkhorn(AscendC::TPipe& pipe, const SinkhornLayout& layout, GM_ADDR alpha, GM_ADDR bias)
        : n_(layout.streams),
          all_(LaneTile(layout.mixes, {0, kTokenLanes})),
          steps_(2 * layout.iterations - 1),
          eps_(layout.eps),
          weights_(AllocateFloats(pipe, all_.Count())),
          sums_(AllocateFloats(pipe, 2 * kMaxStreams * kTokenLanes)),
          alphas_(AllocateFloats(pipe, kMaxMixes * kBlockFloats)),
          biases_(AllocateFloats(pipe, kMaxMixes * kBlockFloats)) {
        Load(sums_, {bias, 0, layout.biasType}, {0, 0, 1, all_.rows, kMaxMixes}, alphas_);
        Spread(biases_, sums_, all_);
        Load(sums_, {alpha, 0, layout.alphaType}, {0, 0, 1, Groups(), kPitchMultiple}, alphas_);
        for (uint32_t group = 0; group < Groups(); ++group) {
            AscendC::Duplicate(alphas_[group * n_ * kBlockFloats], sums_.GetValue(group),
                               static_cast<int32_t>(Width(group) * kBlockFloats));
        }
    }

    __aicore__ __inline__ uint32_t Groups() const { return steps_ > 0 ? 3 : 1; }
    __aicore__ __inline__ uint32_t Width(uint32_t group) const { return group == kComb ? n_ * n_ : n_; }
    __aicore__ __inline__ Floats Part(const Floats& lanes, uint32_t group) const {
        return lanes[group * n_ * kTokenLanes];
    }
    __aicore__ __inline__ Floats Weights(uint32_t group) const { return Part(weights_, group); }

    __aicore__ __inline__ void Compute(const Floats& mixes) {
        Begin(mixes);
        FinishPre();
        if (Groups() == 1) return;
        ScaledSigmoid(Weights(kPost), sums_, Count(kPost), 2.0f, 1.0f);
        AscendC::Adds(Weights(kComb), Weights(kComb), eps_, Count(kComb));
        for (int64_t step = 0; step < steps_; ++step) Normalise(sums_, AxisOf(step), eps_);
    }

protected:
    // The lines of comb that are summed: how many repeats lie between two lines, and between two entries of one.
    struct Axis {
        uint32_t line;
        uint32_t entry;
    };

    __aicore__ __inline__ Axis Rows() const { return {n_, 1}; }
    __aicore__ __inline__ Axis AxisOf(int64_t step) const { return step % 2 == 0 ? Axis{1, n_} : Rows(); }
    __aicore__ __inline__ int32_t Count(uint32_t group) const {
        return static_cast<int32_t>(Width(group) * kTokenLanes);
    }

    // Leaves z in pre and post, and the softmax in comb.
    __aicore__ __inline__ void Begin(const Floats& mixes) {
        Elementwise<Arithmetic::kMul>(Full(weights_, all_), Full(mixes, all_), PerRow(alphas_), all_);
        Shift(weights_, PerRow(biases_), all_);
        if (Groups() == 1) return;
        const Floats comb = Weights(kComb);
        Reduce<Arithmetic::kMax>(sums_, comb, Rows(), 0.0f);
        Apply<Arithmetic::kSub>(comb, sums_, Rows());
        AscendC::Exp(comb, comb, Count(kComb));
        Normalise(sums_, Rows(), 0.0f);
    }

    __aicore__ __inline__ void FinishPre() {
        ScaledSigmoid(weights_, sums_, Count(kPre), 1.0f, 1.0f);
        AscendC::Adds(weights_, weights_, eps_, Count(kPre));
    }

    __aicore__ __inline__ void Normalise(const Floats& sums, const Axis& axis, float eps) {
        Reduce<Arithmetic::kAdd>(sums, Weights(kComb), axis, eps);
        Apply<Arithmetic::kDiv>(Weights(kComb), sums, axis);
    }

    // One result for each line. `offset` is added to its first entry.
    template <Arithmetic op>
    __aicore__ __inline__ void Reduce(const Floats& results, const Floats& matrix, const Axis& axis, float offset) {
        AscendC::Adds(results, matrix, offset, kTokenLanes, n_, AscendC::UnaryRepeatParams(1, 1, 8, 8 * axis.line));
        const AscendC::BinaryRepeatParams strides(1, 1, 1, 8, 8 * axis.line, 8);
        for (uint32_t k = 1; k < n_; ++k)
            Repeat<op>(results, matrix[k * axis.entry * kTokenLanes], results, kTokenLanes, n_, strides);
    }

    // entry = entry op its line's value.
    template <Arithmetic op>
    __aicore__ __inline__ void Apply(const Floats& matrix, const Floats& values, const Axis& axis) {
        const AscendC::BinaryRepeatParams strides(1, 1, 1, 8 * axis.line, 8 * axis.line, 8);
        for (uint32_t k = 0; k < n_; ++k) {
            const Floats entries = matrix[k * axis.entry * kTokenLanes];
            Repeat<op>(entries, entries, values, kTokenLanes, n_, strides);
        }
    }

    const uint32_t n_;
    const Tile all_;
    const int64_t steps_;
    const float eps_;
    const Floats weights_;
    const Floats sums_;
    // A block for each mix.
    const Floats alphas_;
    const Floats biases_;
};

}  // namespace mindspeed_ops
