// What the convolution's forward and backward share: the split of the work, the weights, and a sliding window of x.
#pragma once

#include "../../common/vector/broadcast.h"
#include "../../common/vector/sequences.h"
#include "../../common/vector/stream.h"
#include "state.h"
#include "tiling.h"

namespace mindspeed_ops {

// An empty sequence has work only if it has a state.
__aicore__ __inline__ bool HasStates(const ConvTiling& tiling) {
    return tiling.initialType != kAbsent || tiling.finalType != kAbsent;
}

// Visits the sequences that meet a slice of the tokens. Either cu_seqlens or seq_idx marks them out.
//
// With seq_idx, a sequence is a run of one label within a row of the batch. No token reaches further than kMaxTaps, so
// the runs are cut off that far outside the slice, and a core reads only the labels near its own tokens.
class ConvSequenceWalk {
public:
    __aicore__ __inline__ ConvSequenceWalk(GM_ADDR cuSeqlens, GM_ADDR seqIdx, const ConvTiling& tiling,
                                           const Range& slice)
        : labels_{seqIdx, tiling.labelBytes}, rowLength_(tiling.sequences.length), slice_(slice) {
        if (!labels_.Present()) {
            packed_ = SequenceWalk(cuSeqlens, tiling.sequences, slice, HasStates(tiling));
            return;
        }
        const Range near = Range{slice.begin - kMaxTaps, slice.end + kMaxTaps}.Within({0, tiling.sequences.tokens});
        run_.end = near.begin;
        last_ = near.end;
        do {
            NextRun();
        } while (!Done() && run_.end <= slice.begin);
    }

    __aicore__ __inline__ bool Done() const { return labels_.Present() ? run_.begin >= slice_.end : packed_.Done(); }
    __aicore__ __inline__ Range Tokens() const { return labels_.Present() ? run_ : packed_.Tokens(); }
    // This is the index of the sequence's state. A call with seq_idx has no states.
    __aicore__ __inline__ int64_t Index() const { return packed_.Index(); }
    __aicore__ __inline__ bool IsPadding() const { return label_ < 0; }
    __aicore__ __inline__ void Advance() { labels_.Present() ? NextRun() : packed_.Advance(); }

private:
    __aicore__ __inline__ void NextRun() {
        run_.begin = run_.end;
        if (Done()) return;
        const int64_t stop = Least(last_, (run_.begin / rowLength_ + 1) * rowLength_);
        label_ = labels_.At(run_.end++);
        while (run_.end < stop && labels_.At(run_.end) == label_) ++run_.end;
    }

    const IdList labels_;
    const int64_t rowLength_;
    const Range slice_;
    SequenceWalk packed_;
    Range run_{};
    int64_t last_ = 0;
    int64_t label_ = 0;
};

struct ConvInputs {
    GM_ADDR x;
    GM_ADDR weight;
    GM_ADDR bias;
    GM_ADDR initialState;
    GM_ADDR cuSeqlens;
    GM_ADDR seqIdx;
};

// A slice of the tokens in a strip of the channels.
struct ConvUnit {
    int64_t slice;
    Range tokens;
    Range strip;
};

// A tile of rows, after the `taps` rows that came before it. For x, those rows are the state.
class Window {
public:
    __aicore__ __inline__ Window(AscendC::TPipe& pipe, const ConvTiling& tiling)
        : taps_(tiling.taps),
          pitch_(tiling.tile.pitch),
          data_(AllocateFloats(pipe, (tiling.taps + tiling.tile.rows) * tiling.tile.pitch + kBankSkewFloats)) {}

    __aicore__ __inline__ Floats From(uint32_t row) const { return data_[row * pitch_]; }
    __aicore__ __inline__ Floats History() const { return data_; }
    __aicore__ __inline__ Floats Fresh() const { return From(taps_); }
    __aicore__ __inline__ void ClearHistory() { AscendC::Duplicate(data_, 0.0f, static_cast<int32_t>(taps_ * pitch_)); }

    // Makes the last rows the history. A short tile takes several steps, since a copy may not overlap itself.
    __aicore__ __inline__ void Slide(uint32_t rows) {
        for (uint32_t row = 0; row < taps_; row += rows) {
            CopyFloats(From(row), From(row + rows), Least(rows, taps_ - row) * pitch_);
        }
    }

private:
    uint32_t taps_;
    uint32_t pitch_;
    Floats data_;
};

class ConvBase {
protected:
    // Each 64 KiB has banks of its own, so z_ comes first, and the windows and streams that it meets lie further on.
    // The backward's `sumFloats` fill the gap.
    __aicore__ __inline__ ConvBase(AscendC::TPipe& pipe, const ConvTiling& tiling, const ConvInputs& in,
                                   uint32_t sumFloats = 0)
        : t_(tiling),
          strips_((tiling.channels + tiling.tile.cols - 1) / tiling.tile.cols),
          cuSeqlens_(in.cuSeqlens),
          seqIdx_(in.seqIdx),
          weightIn_{in.weight, tiling.channels, tiling.weightType},
          biasIn_{in.bias, tiling.channels, tiling.biasType},
          initialIn_{in.initialState, tiling.channels * tiling.taps, tiling.initialType},
          minusOnes_(AllocateFloats(pipe, 2 * kBankSkewFloats)),
          z_(AllocateTile(pipe, tiling.tile)),
          sums_(sumFloats > 0 ? AllocateFloats(pipe, sumFloats) : Floats()),
          x_(pipe, tiling),
          states_(pipe, tiling),
          weight_(AllocateFloats(pipe, tiling.taps * tiling.tile.pitch)),
          bias_(AllocateFloats(pipe, tiling.tile.pitch)) {
        AscendC::Duplicate(minusOnes_, -1.0f, kRepeatFloats);
    }

    __aicore__ __inline__ int64_t Units() const { return t_.slices * strips_; }

    // Neighbouring units go to different cores, which spreads a slice of many short sequences over all of them.
    __aicore__ __inline__ ConvUnit BeginUnit(int64_t index) {
        const int64_t slice = index / strips_;
        const int64_t col = index % strips_ * t_.tile.cols;
        const ConvUnit unit{slice,
                            EvenSlice(t_.sequences.tokens, slice, t_.slices),
                            {col, Least<int64_t>(col + t_.tile.cols, t_.channels)}};
        const Tile taps = StripRows(unit, {0, t_.taps}), row = StripRows(unit, {0, 1});
        Load(weight_, weightIn_, taps, z_);
        AscendC::Muls(weight_, weight_, Sign(), taps.Count());
        if (biasIn_.Present()) {
            Load(bias_, biasIn_, row, z_);
            AscendC::Muls(bias_, bias_, Sign(), row.Count());
        }
        return unit;
    }

    __aicore__ __inline__ Tile StripRows(const ConvUnit& unit, const Range& rows) const {
        return {rows.begin, unit.strip.begin, static_cast<uint32_t>(rows.Size()),
                static_cast<uint32_t>(unit.strip.Size()), t_.tile.pitch};
    }

    __aicore__ __inline__ bool HasWork(const ConvSequenceWalk& sequence) const {
        return !sequence.Tokens().Empty() || HasStates(t_);
    }

    // SiLU starts from exp(-z), so for it the weights and the bias are held negated.
    __aicore__ __inline__ float Sign() const { return t_.silu ? -1.0f : 1.0f; }

    // The tokens of a sequence that a unit must read: its own, `taps` before them to fill the window, and `lookahead`
    // after them.
    __aicore__ __inline__ Range TokensToRead(const ConvUnit& unit, const ConvSequenceWalk& sequence,
                                             int64_t lookahead) const {
        return sequence.Tokens().Within({unit.tokens.begin - t_.taps, unit.tokens.end + lookahead});
    }

    __aicore__ __inline__ void FillHistory(const ConvUnit& unit, const ConvSequenceWalk& sequence, const Range& read) {
        if (initialIn_.Present() && read.begin == sequence.Tokens().begin) {
            states_.Read(x_.History(), initialIn_, sequence.Index(), unit.strip);
        } else {
            x_.ClearHistory();
        }
    }

    // dst[row] = the sum over the taps of weight[tap] * window[first + tap * direction + row].
    __aicore__ __inline__ void Filter(const Floats& dst, const Floats& weight, const Window& window, int32_t first,
                                      int32_t direction, const Tile& tile) {
        Elementwise<Arithmetic::kMul>(Full(dst, tile), Full(window.From(first), tile), EachRow(weight), tile);
        for (uint32_t tap = 1; tap < t_.taps; ++tap) {
            const Floats rows = window.From(first + static_cast<int32_t>(tap) * direction);
            Elementwise<Arithmetic::kMulAdd>(Full(dst, tile), Full(rows, tile), EachRow(weight[tap * tile.pitch]),
                                             tile);
        }
    }

    // z_ = Sign() times the convolution of the window's fresh rows.
    __aicore__ __inline__ void Convolve(const Tile& tile) {
        Filter(z_, weight_, x_, 1, 1, tile);
        if (biasIn_.Present()) Shift(z_, EachRow(bias_), tile);
    }

    // data = -1 op data, in a window. Its skew has room for the rest of the last repeat.
    template <Arithmetic op>
    __aicore__ __inline__ void FromMinusOne(const Floats& data, const Tile& tile) const {
        Repeat<op>(data, minusOnes_, data, kRepeatFloats, RoundUp(tile.Count(), kRepeatFloats) / kRepeatFloats,
                   AscendC::BinaryRepeatParams(1, 1, 1, 8, 0, 8));
    }

    const ConvTiling& t_;
    const int64_t strips_;
    GM_ADDR cuSeqlens_;
    GM_ADDR seqIdx_;
    const Matrix weightIn_;
    const Matrix biasIn_;
    const Matrix initialIn_;
    const Floats minusOnes_;
    const Floats z_;
    const Floats sums_;
    // The windows start in one half of the bank groups, and z_ and the weights in the other.
    Window x_;
    StateTransposer states_;
    const Floats weight_;
    const Floats bias_;
};

}  // namespace mindspeed_ops
