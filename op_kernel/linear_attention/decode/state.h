// A state S [K, V] of the gated delta rule, and one token's step on it:
//
//   S = decay * S        S += k (x) beta * (v - S^T k)        o = scale * S^T q
//
// In KDA each row of S has a decay of its own.
// No column of S depends on another, so a core holds a strip of the columns, and changes it where it was copied in.
#pragma once

#include "../../common/vector/broadcast.h"
#include "../../common/vector/matrix.h"
#include "tiling.h"

namespace mindspeed_ops {

struct DeltaToken {
    Floats q;
    Floats k;
    // The strip's part of v. The step leaves o here.
    Floats v;
    // A value for each channel, or one that fills a block.
    Floats decay;
    // It fills a block.
    Floats beta;
};

class DeltaState {
public:
    __aicore__ __inline__ DeltaState(AscendC::TPipe& pipe, uint32_t keyDim, uint32_t pitch)
        : state_(AllocateFloats(pipe, keyDim * pitch)),
          previous_(AllocateFloats(pipe, keyDim * pitch + kBankSkewFloats)),
          sums_(AllocateFloats(pipe, kStateBandRows * pitch)),
          spread_(AllocateFloats(pipe, RoundUp(keyDim, 8) * kBlockFloats)) {}

    // Takes up this strip of `initial`, or zeros if that is absent. The strip before may still be on its way out.
    __aicore__ __inline__ void Begin(const Matrix& initial, const Tile& strip) {
        const Floats spare = previous_;
        previous_ = state_;
        state_ = spare;
        strip_ = strip;
        if (!initial.Present()) {
            Order<AscendC::HardEvent::MTE3_V>();
            AscendC::Duplicate(state_, 0.0f, strip.Count());
            return;
        }
        initial.CopyIn(state_.ReinterpretCast<uint8_t>(), strip);
        Order<AscendC::HardEvent::MTE2_V>();
        // This holds back the next strip, which comes into the buffer that the previous one is leaving.
        Order<AscendC::HardEvent::MTE3_MTE2>();
    }

    __aicore__ __inline__ void End(const Matrix& target) {
        // Also with no copy out: Begin's wait for that pipe is then its wait for the maths.
        Order<AscendC::HardEvent::V_MTE3>();
        if (target.Present()) target.CopyOut(state_.ReinterpretCast<uint8_t>(), strip_);
    }

    template <bool perChannel>
    __aicore__ __inline__ void Step(const DeltaToken& token, float scale) {
        const int32_t cols = static_cast<int32_t>(strip_.cols);
        if constexpr (perChannel) Spread(spread_, token.decay, strip_);
        for (uint32_t row = 0; row < strip_.rows; row += kRowsAtOnce) {
            Scale(state_[row * strip_.pitch], perChannel ? SpreadFrom(row) : Everywhere(token.decay),
                  Band(row, kRowsAtOnce));
        }
        Project(token.k);
        AscendC::Sub(token.v, token.v, sums_, cols);
        Scale(token.v, Everywhere(token.beta), Band(0, 1));
        for (uint32_t row = 0; row < strip_.rows; row += kRowsAtOnce) {
            Elementwise<Arithmetic::kMulAdd>(StateFrom(row), EachRow(token.v), SpreadFrom(row), Band(row, kRowsAtOnce));
        }
        Project(token.q);
        AscendC::Muls(token.v, sums_, scale, cols);
    }

private:
    // The rows that one instruction takes.
    static constexpr uint32_t kRowsAtOnce = kMaxKeyDim / 2;

    __aicore__ __inline__ Operand Everywhere(const Floats& block) const { return {block, 0, 0}; }
    __aicore__ __inline__ Operand StateFrom(uint32_t row) const { return Full(state_[row * strip_.pitch], strip_); }
    __aicore__ __inline__ Operand SpreadFrom(uint32_t row) const { return PerRow(spread_[row * kBlockFloats]); }

    __aicore__ __inline__ Tile Band(uint32_t row, uint32_t mostRows) const {
        return strip_.WithRows({0, Least(mostRows, strip_.rows - row)});
    }

    // Leaves S^T x in the first row of sums_, and x in spread_.
    __aicore__ __inline__ void Project(const Floats& x) {
        const Operand sums = Full(sums_, strip_);
        Spread(spread_, x, strip_);
        Elementwise<Arithmetic::kMul>(sums, StateFrom(0), SpreadFrom(0), Band(0, kStateBandRows));
        for (uint32_t row = kStateBandRows; row < strip_.rows; row += kStateBandRows) {
            Elementwise<Arithmetic::kMulAdd>(sums, StateFrom(row), SpreadFrom(row), Band(row, kStateBandRows));
        }
        for (uint32_t rows = Band(0, kStateBandRows).rows; rows > 1; rows -= rows / 2) {
            const uint32_t folded = rows / 2;
            AscendC::Add(sums_, sums_, sums.At(rows - folded, 0), static_cast<int32_t>(folded * strip_.pitch));
        }
    }

    Floats state_;
    Floats previous_;
    const Floats sums_;
    const Floats spread_;
    Tile strip_{};
};

}  // namespace mindspeed_ops
