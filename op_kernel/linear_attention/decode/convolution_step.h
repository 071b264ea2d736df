// The convolution's update for one token a row, with a 16-bit state of four inputs in the type of x: the usual step of
// decoding. The maths is that of convolution.h, with the same bits.
//
// The state stays as it lies, with each channel's inputs together, so nothing needs the slow Gather. It is read from
// one element on, which drops the oldest input, and x takes the last place of each channel.
#pragma once

#include "convolution.h"

namespace mindspeed_ops {

class ConvStep {
public:
    __aicore__ __inline__ ConvStep(AscendC::TPipe& pipe, const ConvUpdateTiling& tiling,
                                   const ConvUpdateTensors& tensors)
        : t_(tiling.conv),
          pool_(tiling.pool),
          tensors_(tensors),
          x_{tensors.x, t_.channels, t_.xType},
          stateBytes_(kInputs * t_.tile.pitch * sizeof(half)),
          z_(AllocateTile(pipe, t_.tile)),
          input_(AllocateTile(pipe, t_.tile)),
          weight_(AllocateFloats(pipe, t_.taps * t_.tile.pitch)),
          bias_(AllocateFloats(pipe, t_.tile.pitch)),
          staging_(AllocateFloats(pipe, Greatest(t_.taps, 2u) * t_.tile.pitch)),
          older_(AllocateFloats(pipe, 2 * t_.tile.pitch).ReinterpretCast<uint16_t>()) {
        const auto pairs = staging_.ReinterpretCast<int32_t>();
        for (uint32_t pair = 0; pair < kBlockFloats; ++pair) pairs.SetValue(pair, pair % 2 == 0 ? -1 : 0xFFFF);
        AscendC::Adds(older_.ReinterpretCast<int32_t>(), pairs, 0, kRepeatFloats, StateRepeats(),
                      AscendC::UnaryRepeatParams(1, 0, 8, 0));
        pipe.InitBuffer(in_, 2, stateBytes_ + t_.tile.pitch * sizeof(half));
        pipe.InitBuffer(out_, 2, stateBytes_ + t_.tile.pitch * sizeof(half));
    }

    __aicore__ __inline__ void Run() {
        for (LaneWalk lane(CountStrips(t_.channels, t_.tile.cols), t_.sequences.count); !lane.Done(); lane.Advance()) {
            const Range strip = StripAt(lane.Lane(), t_.channels, t_.tile.cols), rows = lane.Slice();
            Tile token{rows.begin, strip.begin, 1, static_cast<uint32_t>(strip.Size()), t_.tile.pitch};
            Fetch(token);
            Load(weight_, {tensors_.weight, t_.channels, t_.weightType}, token.WithRows({0, t_.taps}), staging_);
            if (t_.biasType != kAbsent) {
                Load(bias_, {tensors_.bias, t_.channels, t_.biasType}, token.WithRows({0, 1}), staging_);
            }
            for (; token.row < rows.end; ++token.row) {
                if (token.row + 1 < rows.end) Fetch(token.WithRows({token.row + 1, token.row + 2}));
                RunRow(token);
            }
        }
    }

private:
    static constexpr uint32_t kInputs = kStepStateLength;

    // The token's channels of a slot, less their first `skipped` elements.
    __aicore__ __inline__ static Tile StateOf(int64_t slot, const Tile& token, uint32_t skipped) {
        return {slot, token.col * kInputs + skipped, 1, token.cols * kInputs - skipped, token.pitch * kInputs};
    }

    __aicore__ __inline__ void Fetch(const Tile& token) {
        const Bytes in = in_.AllocTensor<uint8_t>();
        if (const int64_t slot = SlotOf(token.row, tensors_.stateIndices, pool_); slot != kPadding) {
            Matrix{tensors_.stateIn, pool_.stride, t_.xType}.CopyIn(in, StateOf(slot, token, 1));
            x_.CopyIn(in[stateBytes_], token);
        }
        in_.EnQue(in);
    }

    __aicore__ __inline__ void RunRow(const Tile& token) {
        const int64_t slot = SlotOf(token.row, tensors_.stateIndices, pool_);
        Bytes in = in_.DeQue<uint8_t>(), out = out_.AllocTensor<uint8_t>();
        if (slot == kPadding) {
            AscendC::Duplicate(z_, 0.0f, token.Count());
        } else {
            Append(out, in, token);
            Convolve(in, token);
        }
        in_.FreeTensor(in);
        const Matrix y{tensors_.y, t_.channels, t_.xType};
        y.FromFloats(out[stateBytes_], z_, token);
        out_.EnQue(out);
        out = out_.DeQue<uint8_t>();
        if (slot != kPadding) Matrix{tensors_.stateOut, pool_.stride, t_.xType}.CopyOut(out, StateOf(slot, token, 0));
        y.CopyOut(out[stateBytes_], token);
        out_.FreeTensor(out);
    }

    // Widening bfloat16 puts 16 zero bits before each element, so doing it twice takes element c to place 4c + 3.
    // The other three places join as integers, so that bfloat16 is never taken for a float16 NaN.
    __aicore__ __inline__ void Append(const Bytes& state, const Bytes& in, const Tile& token) {
        constexpr auto exact = AscendC::RoundMode::CAST_NONE;
        AscendC::Cast(input_, in[stateBytes_].ReinterpretCast<bfloat16_t>(), exact, token.pitch);
        AscendC::Cast(state.ReinterpretCast<float>(), input_.ReinterpretCast<bfloat16_t>(), exact, 2 * token.pitch);
        const auto inputs = state.ReinterpretCast<uint16_t>(), kept = staging_.ReinterpretCast<uint16_t>();
        const int32_t fetched = static_cast<int32_t>(kInputs * token.cols - 1);
        AscendC::And(kept, in.ReinterpretCast<uint16_t>(), older_, fetched);
        AscendC::Or(inputs, inputs, kept, fetched);
    }

    __aicore__ __inline__ uint32_t StateRepeats() const { return t_.tile.pitch * kInputs / (2 * kRepeatFloats); }

    __aicore__ __inline__ void Convolve(const Bytes& in, const Tile& token) {
        // GatherMask's patterns from this one on each keep one lane of every four.
        constexpr uint8_t kFirstOfFour = 3;
        const AscendC::GatherMaskParams whole(1, StateRepeats(), 8, 0);
        const Bytes picked = staging_.ReinterpretCast<uint8_t>();
        for (uint32_t tap = 0; tap < t_.taps; ++tap) {
            const bool isNewest = tap + 1 == t_.taps;
            if (!isNewest) {
                uint64_t kept = 0;
                AscendC::GatherMask(picked.ReinterpretCast<uint16_t>(), in.ReinterpretCast<uint16_t>(),
                                    static_cast<uint8_t>(kFirstOfFour + kInputs - t_.taps + tap), false, 0, whole,
                                    kept);
            }
            x_.ToFloats(input_, isNewest ? in[stateBytes_] : picked, token);
            tap == 0 ? AscendC::Mul(z_, input_, weight_, token.Count())
                     : AscendC::MulAddDst(z_, input_, weight_[tap * token.pitch], token.Count());
        }
        if (t_.biasType != kAbsent) AscendC::Add(z_, z_, bias_, token.Count());
        if (t_.silu) TimesSigmoid(z_, z_, input_, token.Count());
    }

    const ConvTiling& t_;
    const SlotLayout& pool_;
    const ConvUpdateTensors tensors_;
    const Matrix x_;
    const uint32_t stateBytes_;
    const Floats z_;
    const Floats input_;
    const Floats weight_;
    const Floats bias_;
    const Floats staging_;
    // All ones in the three places of each channel that keep an older input.
    const AscendC::LocalTensor<uint16_t> older_;
    // A strip of a row's state, and then its x or its y.
    AscendC::TQue<AscendC::TPosition::VECIN, 2> in_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> out_;
};

}  // namespace mindspeed_ops
