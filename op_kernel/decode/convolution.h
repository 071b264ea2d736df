// One token of the causal convolution for each row of x [rows, channels], on the vector cores. With the row's slot of
// the pool as state [channels, W]:
//
//   state = state[:, 1:], then x
//   y     = act(bias + the sum over w of weight[w] * state[:, w])
//
// A lane is a strip of the channels over all the rows, so a core keeps its weights resident.
#pragma once

#include "../common/activation.h"
#include "../common/lanes.h"
#include "../common/stream.h"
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
    __aicore__ inline ConvUpdate(AscendC::TPipe& pipe, const ConvUpdateTiling& tiling, const ConvUpdateTensors& tensors)
        : t_(tiling.conv),
          pool_(tiling.pool),
          tensors_(tensors),
          xIn_(pipe, {tensors.x, t_.channels, t_.xType}, t_.tile),
          yOut_(pipe, {tensors.y, t_.channels, t_.xType}, t_.tile),
          states_(pipe, t_),
          window_(AllocateFloats(pipe, (t_.taps + 1) * t_.tile.pitch)),
          weight_(AllocateFloats(pipe, t_.taps * t_.tile.pitch)),
          bias_(AllocateFloats(pipe, t_.tile.pitch)),
          z_(AllocateTile(pipe, t_.tile)) {}

    __aicore__ inline void Run() {
        const int64_t strips = CountStrips(t_.channels, t_.tile.cols);
        for (LaneWalk lane(strips, t_.sequences.tokens); !lane.Done(); lane.Advance()) {
            const Range strip = StripAt(lane.Lane(), t_.channels, t_.tile.cols);
            const Tile taps{0, strip.begin, t_.taps, static_cast<uint32_t>(strip.Size()), t_.tile.pitch};
            xIn_.Start(lane.Slice(), strip);
            Load(weight_, {tensors_.weight, t_.channels, t_.weightType}, taps, window_);
            if (t_.biasType != kAbsent) {
                Load(bias_, {tensors_.bias, t_.channels, t_.biasType}, taps.WithRows({0, 1}), window_);
            }
            for (TileWalk walk(t_.tile, lane.Slice(), strip); !walk.Done(); walk.Advance()) {
                Step(walk.Current(), strip);
                yOut_.Put(z_, walk.Current());
            }
        }
    }

private:
    // The old state's taps, and then x.
    __aicore__ inline Floats Input(uint32_t index) const { return window_[index * t_.tile.pitch]; }

    __aicore__ inline void Step(const Tile& row, const Range& strip) {
        const int32_t count = static_cast<int32_t>(row.cols);
        xIn_.Next(Input(t_.taps), row);
        const int64_t slot = SlotOf(row.row, tensors_.stateIndices, pool_);
        if (slot == kPadding) {
            AscendC::Duplicate(z_, 0.0f, count);
            return;
        }
        states_.Read(window_, {tensors_.stateIn, t_.channels * t_.taps, t_.initialType}, slot, strip);
        states_.Write({tensors_.stateOut, t_.channels * t_.taps, t_.finalType}, Input(1), slot, strip);
        AscendC::Mul(z_, Input(1), weight_, count);
        for (uint32_t tap = 1; tap < t_.taps; ++tap) {
            AscendC::MulAddDst(z_, Input(tap + 1), weight_[tap * row.pitch], count);
        }
        if (t_.biasType != kAbsent) AscendC::Add(z_, z_, bias_, count);
        if (t_.silu) TimesSigmoid(z_, z_, Input(0), count);
    }

    const ConvTiling& t_;
    const SlotLayout& pool_;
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
