// The gates of the delta rule, on tiles of [tokens, heads]:
//
//   beta = sigmoid(b)      z = a + dt_bias      rate = -exp(A_log)      g = rate * softplus(z)
#pragma once

#include "../../common/vector/activation.h"
#include "../../common/vector/broadcast.h"
#include "../../common/vector/matrix.h"
#include "tiling.h"

namespace mindspeed_ops {

// Each step works in place.
class DeltaGates {
public:
    __aicore__ __inline__ DeltaGates(AscendC::TPipe& pipe, const TileShape& shape, const Matrix& aLog,
                                     const Matrix& dtBias)
        : aLog_(aLog), dtBias_(dtBias), pitch_(shape.pitch) {
        if (!Present()) return;
        for (uint32_t i = 0; i < kSoftplusScratchTiles; ++i) scratch_[i] = AllocateTile(pipe, shape);
        rate_ = AllocateFloats(pipe, pitch_);
        bias_ = AllocateFloats(pipe, pitch_);
    }

    __aicore__ __inline__ bool Present() const { return aLog_.Present(); }

    // With `copies`, a tile's row holds that many tokens. Each token's heads then fill whole blocks.
    __aicore__ __inline__ void LoadHeads(const Range& heads, uint32_t copies = 1) {
        const Tile row{0, heads.begin, 1, static_cast<uint32_t>(heads.Size()), pitch_};
        Load(rate_, aLog_, row, scratch_[0]);
        Load(bias_, dtBias_, row, scratch_[1]);
        for (uint32_t copy = 1; copy < copies; ++copy) {
            CopyFloats(rate_[copy * row.cols], rate_, row.cols);
            CopyFloats(bias_[copy * row.cols], bias_, row.cols);
        }
        AscendC::Exp(rate_, rate_, row.Count());
        AscendC::Muls(rate_, rate_, -1.0f, row.Count());
    }

    __aicore__ __inline__ void AddBias(const Floats& a, const Tile& tile) { Shift(a, EachRow(bias_), tile); }
    __aicore__ __inline__ void TimesRate(const Floats& data, const Tile& tile) { Scale(data, EachRow(rate_), tile); }

    // The sigmoid is taken as e / (1 + e), with e = exp(b). The result is 1 well before the cap, which keeps e finite.
    __aicore__ __inline__ void ToBeta(const Floats& b, const Tile& tile) {
        AscendC::Mins(b, b, 40.0f, tile.Count());
        AscendC::Exp(b, b, tile.Count());
        AscendC::Adds(scratch_[0], b, 1.0f, tile.Count());
        AscendC::Div(b, b, scratch_[0], tile.Count());
    }

    __aicore__ __inline__ void ToLogDecay(const Floats& z, const Tile& tile) {
        Softplus(z, scratch_, tile.Count());
        TimesRate(z, tile);
    }

    // data *= softplus'(z).
    __aicore__ __inline__ void TimesSoftplusSlope(const Floats& data, const Floats& z, const Tile& tile) {
        TimesSigmoid(data, z, scratch_[0], tile.Count());
    }

    // data *= sigmoid'(b), as 1 / (e + 2 + 1 / e) with e = exp(b): beta * (1 - beta) would cancel for a large b.
    // It uses up b.
    __aicore__ __inline__ void TimesSigmoidSlope(const Floats& data, const Floats& b, const Tile& tile) {
        const Floats& sum = scratch_[0];
        AscendC::Exp(b, b, tile.Count());
        AscendC::Duplicate(sum, 1.0f, tile.Count());
        AscendC::Div(sum, sum, b, tile.Count());
        AscendC::Add(sum, sum, b, tile.Count());
        AscendC::Adds(sum, sum, 2.0f, tile.Count());
        AscendC::Div(data, data, sum, tile.Count());
    }

private:
    const Matrix aLog_;
    const Matrix dtBias_;
    const uint32_t pitch_;
    Floats scratch_[kSoftplusScratchTiles];
    Floats rate_;
    Floats bias_;
};

}  // namespace mindspeed_ops
