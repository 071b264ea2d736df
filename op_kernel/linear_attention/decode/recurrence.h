// The gated delta rule, token by token: what the recurrent forms and the packed step all run.
//
// A lane is a strip of one value head's columns, over all the tokens. A core runs the sequences that start in its slice
// of the lanes, and keeps each one's state in the unified buffer from its first token to its last.
#pragma once

#include "../../common/vector/lanes.h"
#include "../../common/vector/sequences.h"
#include "slots.h"
#include "tokens.h"

namespace mindspeed_ops {

struct StateTensors {
    GM_ADDR initialState;
    GM_ADDR finalState;
    GM_ADDR cuSeqlens;
    GM_ADDR stateIndices;
};

// With `perChannel`, g has a value for each channel of k.
template <bool perChannel>
class Recurrence {
public:
    __aicore__ __inline__ Recurrence(AscendC::TPipe& pipe, const RecurrenceTiling& tiling, const TokenTensors& tokens,
                                     const StateTensors& states)
        : t_(tiling),
          states_(states),
          state_(pipe, tiling.keyTile.cols, tiling.valueTile.pitch),
          tokens_(pipe, tiling, tokens) {}

    __aicore__ __inline__ void Run() {
        const int64_t strips = CountStrips(t_.valueDim, t_.valueTile.cols);
        // Without any token, the states still pass from initial to final.
        const int64_t length = Greatest<int64_t>(t_.sequences.tokens, 1);
        for (LaneWalk lane(t_.valueHeads * strips, length); !lane.Done(); lane.Advance()) {
            RunHead(lane.Lane() / strips, StripAt(lane.Lane() % strips, t_.valueDim, t_.valueTile.cols), lane.Slice());
        }
    }

private:
    __aicore__ __inline__ Matrix SlotAt(int64_t slot, GM_ADDR pool, FloatType type) const {
        return Matrix{pool, t_.valueDim, type}.From(0, slot * t_.pool.stride);
    }

    __aicore__ __inline__ void RunHead(int64_t head, const Range& strip, const Range& slice) {
        const uint32_t keyDim = t_.keyTile.cols;
        const uint32_t cols = static_cast<uint32_t>(strip.Size());
        tokens_.BeginHead(head, strip);
        for (SequenceWalk walk(states_.cuSeqlens, t_.sequences, slice); !walk.Done(); walk.Advance()) {
            const Range own = walk.Tokens();
            if (own.begin < slice.begin) continue;
            const int64_t slot = SlotOf(walk.Index(), states_.stateIndices, t_.pool);
            if (slot != kPadding) {
                state_.Begin(SlotAt(slot, states_.initialState, t_.initialType),
                             {head * keyDim, strip.begin, keyDim, cols, t_.valueTile.pitch});
            }
            for (int64_t index = own.begin; index < own.end; ++index) {
                const DeltaToken token = tokens_.Take(index, Greatest(own.end, slice.end));
                if (slot != kPadding) {
                    state_.Step<perChannel>(token, t_.scale);
                } else {
                    AscendC::Duplicate(token.v, 0.0f, static_cast<int32_t>(cols));
                }
                tokens_.Finish(index);
            }
            if (slot != kPadding) state_.End(SlotAt(slot, states_.finalState, t_.finalType));
        }
    }

    const RecurrenceTiling& t_;
    const StateTensors states_;
    DeltaState state_;
    DeltaTokens<perChannel> tokens_;
};

}  // namespace mindspeed_ops
