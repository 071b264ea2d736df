// The gates of the delta rule, on tiles of [tokens, heads]:
//
//   beta = sigmoid(b)      z = a + dt_bias      rate = -exp(A_log)      g = rate * softplus(z)
#pragma once

#include "../common/activation.h"
#include "../common/broadcast.h"
#include "../common/matrix.h"
#include "tiling.h"

namespace mindspeed_ops {

// Each step works in place.
class DeltaGates {
public:
    __aicore__ inline DeltaGates(AscendC::TPipe& pipe, const TileShape& shape, const Matrix& aLog, const Matrix& dtBias)
        : aLog_(aLog), dtBias_(dtBias), pitch_(shape.pitch) {
        if (!Present()) return;
        for (uint32_t i = 0; i < kGateScratchTiles; ++i) scratch_[i] = AllocateTile(pipe, shape);
        rate_ = AllocateFloats(pipe, pitch_);
        bias_ = AllocateFloats(pipe, pitch_);
    }

    __aicore__ inline bool Present() const { return aLog_.Present(); }

    __aicore__ inline void LoadHeads(const Range& heads) {
        const Tile row{0, heads.begin, 1, static_cast<uint32_t>(heads.Size()), pitch_};
        Load(rate_, aLog_, row, scratch_[0]);
        Load(bias_, dtBias_, row, scratch_[1]);
        AscendC::Exp(rate_, rate_, row.Count());
        AscendC::Muls(rate_, rate_, -1.0f, row.Count());
    }

    __aicore__ inline void AddBias(const Floats& a, const Tile& tile) { Shift(a, EachRow(bias_), tile); }
    __aicore__ inline void TimesRate(const Floats& data, const Tile& tile) { Scale(data, EachRow(rate_), tile); }

    __aicore__ inline void ToBeta(const Floats& b, const Tile& tile) {
        AscendC::Duplicate(scratch_[0], 1.0f, tile.Count());
        AscendC::Muls(b, b, -1.0f, tile.Count());
        AscendC::Exp(b, b, tile.Count());
        AscendC::Add(b, b, scratch_[0], tile.Count());
        AscendC::Div(b, scratch_[0], b, tile.Count());
    }

    __aicore__ inline void ToLogDecay(const Floats& z, const Tile& tile) {
        Softplus(z, tile.Count());
        TimesRate(z, tile);
    }

    // data *= softplus'(z).
    __aicore__ inline void TimesSoftplusSlope(const Floats& data, const Floats& z, const Tile& tile) {
        TimesSigmoid(data, z, scratch_[0], tile.Count());
    }

    // data *= sigmoid'(b), as e / (1 + e)^2 with e = exp(-|b|): beta * (1 - beta) would cancel for a large b.
    __aicore__ inline void TimesSigmoidSlope(const Floats& data, const Floats& b, const Tile& tile) {
        const Floats& e = scratch_[0];
        ExpOfMinusAbs(e, b, tile.Count());
        AscendC::Mul(data, data, e, tile.Count());
        AscendC::Adds(e, e, 1.0f, tile.Count());
        AscendC::Mul(e, e, e, tile.Count());
        AscendC::Div(data, data, e, tile.Count());
    }

private:
    __aicore__ inline void ExpOfMinusAbs(const Floats& dst, const Floats& src, int32_t count) {
        AscendC::Abs(dst, src, count);
        AscendC::Muls(dst, dst, -1.0f, count);
        AscendC::Exp(dst, dst, count);
    }

    // softplus(z) = max(z, 0) + ln(1 + e), with e = exp(-|z|). Forming 1 + e would lose a small e, so the logarithm is
    // taken as 2 * atanh(s) with s = e / (2 + e) <= 1/3. That is s times a series in s^2, and the minimax cubic here is
    // within 2e-7 of it.
    __aicore__ inline void Softplus(const Floats& z, int32_t count) {
        constexpr int32_t kTerms = 4;
        const float factors[kTerms] = {0.339835612f, 0.396359696f, 0.666734833f, 2.0f};
        const Floats& s = scratch_[0];
        const Floats& square = scratch_[1];
        const Floats& series = scratch_[2];
        ExpOfMinusAbs(s, z, count);
        AscendC::Adds(square, s, 2.0f, count);
        AscendC::Div(s, s, square, count);
        AscendC::Mul(square, s, s, count);
        AscendC::Muls(series, square, factors[0], count);
        for (int32_t term = 1; term < kTerms; ++term) {
            AscendC::Adds(series, series, factors[term], count);
            if (term + 1 < kTerms) AscendC::Mul(series, series, square, count);
        }
        AscendC::Maxs(z, z, 0.0f, count);
        AscendC::MulAddDst(z, series, s, count);
    }

    const Matrix aLog_;
    const Matrix dtBias_;
    const uint32_t pitch_;
    Floats scratch_[kGateScratchTiles];
    Floats rate_;
    Floats bias_;
};

}  // namespace mindspeed_ops
