// The causal convolution of a few new tokens for each row of x [rows, T, channels], on the vector cores. With the row's
// slot of the pool as state [channels, L], where L is at least W - 1, for each token:
//
//   inputs = state, then x
//   y      = act(bias + the sum over w of weight[w] * inputs[:, L + 1 - W + w])
//   state  = inputs[:, 1:]
//
// A lane is a strip of the channels over all the rows, so a core keeps its weights resident.
#include "../../common/vector/activation.h"
#include "../../common/vector/lanes.h"
#include "../../common/vector/stream.h"
#include "../convolution/state.h"
#include "slots.h"

namespace mindspeed_ops {

struct ConvUpdateTensors {
    GM_ADDR x;
    GM_ADDR stateIn;
    GM_ADDR weight;
    GM_ADDR bias;
    GM_ADDR stateIndices;
    GM_ADDR stateOut;
    GM_ADDR y;
};

class ConvUpdate {
public:
    __aicore__ __inline__ ConvUpdate(AscendC::TPipe& pipe, const ConvUpdateTiling& tiling,
                                     const ConvUpdateTensors& tensors)
        : t_(tiling.conv),
          pool_(tiling.pool),
          spareRows_(tiling.spareRows),
          tensors_(tensors),
          xIn_(pipe, {tensors.x, t_.channels, t_.xType}, t_.tile),
          yOut_(pipe, {tensors.y, t_.channels, t_.xType}, t_.tile),
          states_(pipe, t_),
          window_(AllocateFloats(pipe, (t_.stateLength + spareRows_) * t_.tile.pitch)),
          weight_(AllocateFloats(pipe, t_.taps * t_.tile.pitch)),
          bias_(AllocateFloats(pipe, t_.tile.pitch)),
          z_(AllocateTile(pipe, t_.tile)) {}

    __aicore__ __inline__ void Run() {
        const int64_t strips = CountStrips(t_.channels, t_.tile.cols);
        for (LaneWalk lane(strips, t_.sequences.count); !lane.Done(); lane.Advance()) {
            const Range strip = StripAt(lane.Lane(), t_.channels, t_.tile.cols);
            const Tile taps{0, strip.begin, t_.taps, static_cast<uint32_t>(strip.Size()), t_.tile.pitch};
            const Range rows = lane.Slice();
            xIn_.Start({rows.begin * t_.sequences.length, rows.end * t_.sequences.length}, strip);
            Load(weight_, {tensors_.weight, t_.channels, t_.weightType}, taps, window_);
            if (t_.biasType != kAbsent) {
                Load(bias_, {tensors_.bias, t_.channels, t_.biasType}, taps.WithRows({0, 1}), window_);
            }
            for (int64_t row = rows.begin; row < rows.end; ++row) RunRow(row, strip);
        }
    }

private:
    // The state's inputs, and then the new tokens.
    __aicore__ __inline__ Floats Input(uint32_t index) const { return window_[index * t_.tile.pitch]; }

    __aicore__ __inline__ void RunRow(int64_t row, const Range& strip) {
        const int64_t slot = SlotOf(row, tensors_.stateIndices, pool_);
        const Range tokens{row * t_.sequences.length, (row + 1) * t_.sequences.length};
        uint32_t oldest = 0;
        for (TileWalk walk(t_.tile, tokens, strip); !walk.Done(); walk.Advance()) {
            const Tile token = walk.Current();
            if (oldest == spareRows_) {
                for (uint32_t input = 0; input < t_.stateLength; ++input) {
                    CopyFloats(Input(input), Input(oldest + input), token.pitch);
                }
                oldest = 0;
            }
            xIn_.Next(Input(oldest + t_.stateLength), token);
            if (slot == kPadding) {
                AscendC::Duplicate(z_, 0.0f, static_cast<int32_t>(token.cols));
            } else {
                if (token.row == tokens.begin) {
                    states_.Read(window_, {tensors_.stateIn, pool_.stride, t_.initialType}, slot, strip);
                }
                if (token.row + 1 == tokens.end) {
                    states_.Write({tensors_.stateOut, pool_.stride, t_.finalType}, Input(oldest + 1), slot, strip);
                }
                Convolve(oldest++, token);
            }
            yOut_.Put(z_, token);
        }
    }

    // The oldest input leaves the state, so its row serves as scratch once it has been read.
    __aicore__ __inline__ void Convolve(uint32_t oldest, const Tile& token) {
        const int32_t count = static_cast<int32_t>(token.cols);
        const uint32_t first = oldest + t_.stateLength + 1 - t_.taps;
        AscendC::Mul(z_, Input(first), weight_, count);
        for (uint32_t tap = 1; tap < t_.taps; ++tap) {
            AscendC::MulAddDst(z_, Input(first + tap), weight_[tap * token.pitch], count);
        }
        if (t_.biasType != kAbsent) AscendC::Add(z_, z_, bias_, count);
        if (t_.silu) TimesSigmoid(z_, z_, Input(oldest), count);
    }

    const ConvTiling& t_;
    const SlotLayout& pool_;
    const uint32_t spareRows_;
    const ConvUpdateTensors tensors_;
    TileReader xIn_;
    TileWriter yOut_;
    StateTransposer states_;
    const Floats window_;
    const Floats weight_;
    const Floats bias_;
    const Floats z_;
};

// The convolution's update for one token a row, with a 16-bit state of four inputs in the type of x: the usual step of
// decoding. The maths is that of ConvUpdate, with the same bits.
//
// The state keeps its layout, with each channel's inputs together, so nothing needs the slow Gather. It is read from
// one element on, which drops the oldest input, and x takes the last place of each channel.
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

extern "C" __global__ __aicore__ void mindspeed_causal_conv1d_update(GM_ADDR x, GM_ADDR state, GM_ADDR weight,
                                                                     GM_ADDR bias, GM_ADDR stateIndices,
                                                                     GM_ADDR stateOut, GM_ADDR y, GM_ADDR workspace,
                                                                     GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ConvUpdateTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const mindspeed_ops::ConvUpdateTensors tensors{x, state, weight, bias, stateIndices, stateOut, y};
    if (plan.conv.isStep) {
        mindspeed_ops::ConvStep(pipe, plan, tensors).Run();
    } else {
        mindspeed_ops::ConvUpdate(pipe, plan, tensors).Run();
    }
}
