// The causal convolution of a few new tokens for each row of x [rows, T, channels], on the vector cores. With the row's
// slot of the pool as state [channels, L], where L is at least W - 1, for each token:
//
//   inputs = state, then x
//   y      = act(bias + the sum over w of weight[w] * inputs[:, L + 1 - W + w])
//   state  = inputs[:, 1:]
//
// A lane is a strip of the channels over all the rows, so a core keeps its weights resident.
#pragma once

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

}  // namespace mindspeed_ops
