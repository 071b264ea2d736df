// A depthwise causal convolution of x [tokens, channels], on the vector cores. With W taps:
//
//   z[t] = bias + the sum over w of weight[w] * x[t - (W - 1) + w]
//   y[t] = act(z[t]) + residual[t]
//
// Before a sequence's first token, x is its initial state, or zero. The final state is the last W rows of x so
// extended. Where seq_idx is negative, act(z) counts as zero. A unit of work keeps its weights resident and slides a
// window down its tokens, so it reads each of them once.
#include "base.h"

namespace mindspeed_ops {

class ConvForward : ConvBase {
public:
    __aicore__ __inline__ ConvForward(AscendC::TPipe& pipe, const ConvTiling& tiling, const ConvInputs& in,
                                      GM_ADDR residual, GM_ADDR y, GM_ADDR finalState)
        : ConvBase(pipe, tiling, in),
          finalOut_{finalState, tiling.channels * tiling.taps, tiling.finalType},
          xIn_(pipe, {in.x, tiling.channels, tiling.xType}, tiling.tile),
          residualIn_(pipe, {residual, tiling.channels, tiling.residualType}, tiling.tile),
          yOut_(pipe, {y, tiling.channels, tiling.xType}, tiling.tile) {}

    __aicore__ __inline__ void Run() {
        for (int64_t index = AscendC::GetBlockIdx(); index < Units(); index += AscendC::GetBlockNum()) {
            const ConvUnit unit = BeginUnit(index);
            for (ConvSequenceWalk walk(cuSeqlens_, seqIdx_, t_, unit.tokens); !walk.Done(); walk.Advance()) {
                if (HasWork(walk)) RunSequence(unit, walk);
            }
        }
    }

private:
    __aicore__ __inline__ void RunSequence(const ConvUnit& unit, const ConvSequenceWalk& sequence) {
        const Range read = TokensToRead(unit, sequence, 0);
        xIn_.Start(read, unit.strip);
        residualIn_.Start(read, unit.strip);
        FillHistory(unit, sequence, read);
        for (TileWalk walk(t_.tile, read, unit.strip); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            xIn_.Next(x_.Fresh(), tile);
            Convolve(tile);
            x_.Slide(tile.rows);
            const Floats scratch = x_.Fresh();
            if (t_.silu) {
                // silu(z) = -z / (-1 - exp(-z))
                AscendC::Exp(scratch, z_, tile.Count());
                FromMinusOne<Arithmetic::kSub>(scratch, tile);
                AscendC::Div(z_, z_, scratch, tile.Count());
            }
            if (sequence.IsPadding()) AscendC::Duplicate(z_, 0.0f, tile.Count());
            if (residualIn_.Present()) {
                residualIn_.Next(scratch, tile);
                AscendC::Add(z_, z_, scratch, tile.Count());
            }
            yOut_.PutRows(z_, tile, unit.tokens);
        }
        if (finalOut_.Present() && sequence.Tokens().end <= unit.tokens.end) {
            states_.Write(finalOut_, x_.History(), sequence.Index(), unit.strip);
        }
    }

    const Matrix finalOut_;
    TileReader xIn_;
    TileReader residualIn_;
    TileWriter yOut_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_causal_conv1d(GM_ADDR x, GM_ADDR weight, GM_ADDR bias,
                                                              GM_ADDR initialState, GM_ADDR cuSeqlens, GM_ADDR seqIdx,
                                                              GM_ADDR residual, GM_ADDR y, GM_ADDR finalState,
                                                              GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ConvTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::ConvForward kernel(pipe, plan, {x, weight, bias, initialState, cuSeqlens, seqIdx}, residual, y,
                                      finalState);
    kernel.Run();
}
