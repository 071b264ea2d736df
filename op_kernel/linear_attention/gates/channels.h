// KDA's gate, on tiles of [tokens, channels] of one head. With x = g + dt_bias and rate = exp(A_log):
//
//   y = -rate * softplus(x)        or, with a bound,        y = bound * sigmoid(rate * x)
#pragma once

#include "../../common/vector/activation.h"
#include "../../common/vector/broadcast.h"
#include "../../common/vector/lanes.h"
#include "../../common/vector/matrix.h"
#include "tiling.h"

namespace mindspeed_ops {

class ChannelGate {
public:
    __aicore__ __inline__ ChannelGate(AscendC::TPipe& pipe, const TileShape& shape, const ChannelGateLayout& layout,
                                      GM_ADDR aLog, GM_ADDR dtBias, int64_t keyDim)
        : aLog_{aLog, 1, layout.aLogType},
          dtBias_{dtBias, keyDim, layout.dtBiasType},
          form_(layout.form),
          bound_(layout.bound),
          pitch_(shape.pitch) {
        if (!Present()) return;
        for (uint32_t i = 0; i < kSoftplusScratchTiles; ++i) scratch_[i] = AllocateTile(pipe, shape);
        bias_ = AllocateFloats(pipe, pitch_);
    }

    __aicore__ __inline__ bool Present() const { return form_ != kNoGate; }

    __aicore__ __inline__ void LoadHead(int64_t head, const Range& channels) {
        if (dtBias_.Present()) {
            Load(bias_, dtBias_, {head, channels.begin, 1, static_cast<uint32_t>(channels.Size()), pitch_},
                 scratch_[0]);
        }
        if (!aLog_.Present()) return;
        Load(scratch_[2], aLog_, {head, 0, 1, 1, kPitchMultiple}, scratch_[1]);
        AscendC::Exp(scratch_[2], scratch_[2], 1);
        rate_ = scratch_[2].GetValue(0);
    }

    // Turns g into y.
    __aicore__ __inline__ void Apply(const Floats& g, const Tile& tile) {
        if (dtBias_.Present()) Shift(g, EachRow(bias_), tile);
        if (form_ == kBoundedGate) return ScaledSigmoid(g, scratch_[0], tile.Count(), bound_, rate_);
        Softplus(g, scratch_, tile.Count());
        AscendC::Muls(g, g, -rate_, tile.Count());
    }

    // Turns dy into dg, and adds each element's share of dA_log to `aLogSums`. It uses up g, and `softplus` is scratch.
    __aicore__ __inline__ void Differentiate(const Floats& dy, const Floats& g, const Floats& aLogSums,
                                             const Floats& softplus, const Tile& tile) {
        const int32_t count = tile.Count();
        const Floats& denominator = scratch_[1];
        if (dtBias_.Present()) Shift(g, EachRow(bias_), tile);
        if (form_ == kBoundedGate) {
            AscendC::Muls(dy, dy, bound_ * rate_, count);
            TimesSigmoidSlope(dy, g, scratch_[0], denominator, count, rate_);
            if (aLog_.Present()) AscendC::MulAddDst(aLogSums, dy, g, count);
            return;
        }
        AscendC::Muls(dy, dy, -rate_, count);
        if (aLog_.Present()) {
            CopyFloats(softplus, g, count);
            Softplus(softplus, scratch_, count);
            AscendC::MulAddDst(aLogSums, dy, softplus, count);
        }
        TimesSigmoid(dy, g, denominator, count);
    }

private:
    const Matrix aLog_;
    const Matrix dtBias_;
    const GateForm form_;
    const float bound_;
    const uint32_t pitch_;
    Floats scratch_[kSoftplusScratchTiles];
    Floats bias_;
    float rate_ = 1.0f;
};

// One of KdaGateTiling's tasks.
struct GateTask {
    __aicore__ __inline__ GateTask(const KdaGateTiling& t, int64_t index) {
        const int64_t strips = CountStrips(t.keyDim, t.tile.cols);
        slice = index % t.slices;
        strip = index / t.slices % strips;
        head = index / t.slices / strips;
        tokens = EvenSlice(t.tokens, slice, t.slices);
        channels = StripAt(strip, t.keyDim, t.tile.cols);
        cols = {head * t.keyDim + channels.begin, head * t.keyDim + channels.end};
    }

    __aicore__ __inline__ static Range OfThisCore(const KdaGateTiling& t) {
        return CoreSlice(t.heads * CountStrips(t.keyDim, t.tile.cols) * t.slices);
    }

    int64_t slice;
    int64_t strip;
    int64_t head;
    Range tokens;
    // Within the head, and within a token's row.
    Range channels;
    Range cols;
};

}  // namespace mindspeed_ops
