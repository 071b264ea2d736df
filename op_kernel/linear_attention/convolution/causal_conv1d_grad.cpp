// The backward of the causal convolution, on the vector cores. With W taps, and z recomputed from x:
//
//   dz[t]      = dy[t] * act'(z[t])
//   dx[p]      = the sum over w of weight[w] * dz[p + (W - 1) - w]
//   dweight[w] = the sum over t of dz[t] * x[t - (W - 1) + w]
//
// dx is the same filter as the forward, mirrored, and trails dz by W rows. So the first W rows that come out of a
// sequence are its initial state's gradient, and W rows of zero dz flush its last ones, which the final state's
// gradient joins. Each slice of the tokens writes its own row of dweight and dbias, for MindspeedColumnSum to add up.
#include "base.h"

namespace mindspeed_ops {

struct ConvGradients {
    GM_ADDR dy;
    GM_ADDR dfinal;
    GM_ADDR dx;
    GM_ADDR dweight;
    GM_ADDR dbias;
    GM_ADDR dinitial;
};

class ConvBackward : ConvBase {
public:
    __aicore__ __inline__ ConvBackward(AscendC::TPipe& pipe, const ConvTiling& tiling, const ConvInputs& in,
                                       const ConvGradients& grads)
        : ConvBase(pipe, tiling, in, tiling.taps * SumRows(tiling) * tiling.tile.pitch),
          dfinalIn_{grads.dfinal, tiling.channels * tiling.taps, tiling.finalType},
          dinitialOut_{grads.dinitial, tiling.channels * tiling.taps, tiling.initialType},
          dweightOut_{grads.dweight, tiling.channels, kFloat32},
          dbiasOut_{grads.dbias, tiling.channels, kFloat32},
          xIn_{in.x, tiling.channels, tiling.xType},
          dyIn_{grads.dy, tiling.channels, tiling.xType},
          plainWeight_(AllocateFloats(pipe, tiling.taps * tiling.tile.pitch + kBankSkewFloats)),
          dz_(pipe, tiling),
          inputs_(pipe, tiling.tile.rows * tiling.tile.pitch * xIn_.ElementBytes()),
          dxOut_(pipe, {grads.dx, tiling.channels, tiling.xType}, tiling.tile),
          sumRows_(SumRows(tiling)),
          dbias_(AllocateFloats(pipe, tiling.tile.pitch)) {
        if (dinitialOut_.Present()) dinitial_ = AllocateFloats(pipe, tiling.taps * tiling.tile.pitch);
    }

    __aicore__ __inline__ void Run() {
        for (int64_t index = AscendC::GetBlockIdx(); index < Units(); index += AscendC::GetBlockNum()) {
            const ConvUnit unit = BeginUnit(index);
            const Tile weightRows = StripRows(unit, {unit.slice * t_.taps, (unit.slice + 1) * t_.taps});
            const Tile biasRow = StripRows(unit, {unit.slice, unit.slice + 1});
            AscendC::Muls(plainWeight_, weight_, Sign(), weightRows.Count());
            AscendC::Duplicate(sums_, 0.0f, static_cast<int32_t>(sumRows_) * weightRows.Count());
            AscendC::Duplicate(dbias_, 0.0f, biasRow.Count());
            for (ConvSequenceWalk walk(cuSeqlens_, seqIdx_, t_, unit.tokens); !walk.Done(); walk.Advance()) {
                if (HasWork(walk)) RunSequence(unit, walk);
            }
            AscendC::Duplicate(z_, 0.0f, weightRows.Count());
            for (uint32_t tap = 0; tap < t_.taps; ++tap) {
                AccumulateRows(z_[tap * t_.tile.pitch], SumsOf(tap), StripRows(unit, {0, sumRows_}));
            }
            Store(dweightOut_, z_, weightRows, x_.Fresh());
            if (biasIn_.Present()) Store(dbiasOut_, dbias_, biasRow, x_.Fresh());
        }
    }

private:
    // Each tap sums into half a tile: two long instructions a tile, and room left for the tile to be tall.
    __aicore__ __inline__ static uint32_t SumRows(const ConvTiling& tiling) { return (tiling.tile.rows + 1) / 2; }

    __aicore__ __inline__ Floats SumsOf(uint32_t tap) const { return sums_[tap * sumRows_ * t_.tile.pitch]; }

    __aicore__ __inline__ void RunSequence(const ConvUnit& unit, const ConvSequenceWalk& sequence) {
        const Range tokens = sequence.Tokens();
        const Range read = TokensToRead(unit, sequence, t_.taps);
        const Range own = tokens.Within(unit.tokens);
        const bool ownsInitial = dinitialOut_.Present() && tokens.begin >= unit.tokens.begin;
        const Range initial{tokens.begin - (ownsInitial ? t_.taps : 0), tokens.begin};
        TileWalk walk(t_.tile, read, unit.strip);
        if (!walk.Done()) inputs_.Fetch(xIn_, walk.Current());
        FillHistory(unit, sequence, read);
        dz_.ClearHistory();
        while (!walk.Done()) {
            const Tile tile = walk.Current();
            NextDz(tile);
            walk.Advance();
            if (!walk.Done()) inputs_.Fetch(xIn_, walk.Current());
            if (sequence.IsPadding()) {
                AscendC::Duplicate(dz_.Fresh(), 0.0f, tile.Count());
            } else {
                AccumulateParameters(tile, own);
            }
            Filter(z_, plainWeight_, dz_, t_.taps - 1, -1, tile);
            Emit(tile, own, initial);
            x_.Slide(tile.rows);
            dz_.Slide(tile.rows);
        }
        if (read.end == tokens.end) {
            const Tile flush = StripRows(unit, {tokens.end, tokens.end + t_.taps});
            AscendC::Duplicate(dz_.Fresh(), 0.0f, flush.Count());
            Filter(z_, plainWeight_, dz_, t_.taps - 1, -1, flush);
            if (dfinalIn_.Present()) {
                states_.Read(x_.Fresh(), dfinalIn_, sequence.Index(), unit.strip);
                AscendC::Add(z_, z_, x_.Fresh(), flush.Count());
            }
            Emit(flush, own, initial);
        }
        if (ownsInitial) states_.Write(dinitialOut_, dinitial_, sequence.Index(), unit.strip);
    }

    // With s = sigmoid(z), silu'(z) = -s * (-z + z * s - 1). That takes one slow division, and no third tile.
    __aicore__ __inline__ void NextDz(const Tile& tile) {
        const Floats dz = dz_.Fresh();
        const int32_t count = tile.Count();
        inputs_.Take(x_.Fresh(), xIn_, tile);
        inputs_.Fetch(dyIn_, tile);
        if (t_.silu) {
            Convolve(tile);
            AscendC::Exp(dz, z_, count);
            AscendC::Adds(dz, dz, 1.0f, count);
            FromMinusOne<Arithmetic::kDiv>(dz, tile);
            AscendC::MulAddDst(z_, z_, dz, count);
            AscendC::Adds(z_, z_, -1.0f, count);
            AscendC::Mul(dz, dz, z_, count);
        }
        inputs_.Take(t_.silu ? z_ : dz, dyIn_, tile);
        if (t_.silu) AscendC::Mul(dz, dz, z_, count);
    }

    __aicore__ __inline__ void AccumulateParameters(const Tile& tile, const Range& own) {
        const Range rows = tile.Rows().Within(own);
        if (rows.Empty()) return;
        const Tile counted = tile.WithRows(rows);
        const uint32_t skipped = static_cast<uint32_t>(rows.begin - tile.row);
        const Floats dz = dz_.From(t_.taps + skipped);
        if (biasIn_.Present()) AccumulateRows(dbias_, dz, counted);
        for (uint32_t tap = 0; tap < t_.taps; ++tap) {
            for (uint32_t row = 0; row < counted.rows; row += sumRows_) {
                AscendC::MulAddDst(SumsOf(tap), dz[row * tile.pitch], x_.From(1 + tap + skipped + row),
                                   static_cast<int32_t>(Least(sumRows_, counted.rows - row) * tile.pitch));
            }
        }
    }

    // z_ holds the gradient of the rows `taps` before the tile's.
    __aicore__ __inline__ void Emit(const Tile& tile, const Range& own, const Range& initial) {
        const Tile trailing = tile.WithRows({tile.row - t_.taps, tile.row + tile.rows - t_.taps});
        dxOut_.PutRows(z_, trailing, own);
        const Range rows = trailing.Rows().Within(initial);
        if (rows.Empty()) return;
        CopyFloats(dinitial_[(rows.begin - initial.begin) * tile.pitch], z_[(rows.begin - trailing.row) * tile.pitch],
                   static_cast<uint32_t>(rows.Size()) * tile.pitch);
    }

    const Matrix dfinalIn_;
    const Matrix dinitialOut_;
    const Matrix dweightOut_;
    const Matrix dbiasOut_;
    const Matrix xIn_;
    const Matrix dyIn_;
    // Never negated.
    const Floats plainWeight_;
    Window dz_;
    // A tile of dy arrives while its x is convolved, and the next of x while the gradients are summed.
    SharedReader inputs_;
    TileWriter dxOut_;
    const uint32_t sumRows_;
    const Floats dbias_;
    Floats dinitial_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_causal_conv1d_grad(
    GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR initialState, GM_ADDR cuSeqlens, GM_ADDR seqIdx, GM_ADDR dy,
    GM_ADDR dfinal, GM_ADDR dx, GM_ADDR dweight, GM_ADDR dbias, GM_ADDR dinitial, GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::ConvTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::ConvBackward kernel(pipe, plan, {x, weight, bias, initialState, cuSeqlens, seqIdx},
                                       {dy, dfinal, dx, dweight, dbias, dinitial});
    kernel.Run();
}
