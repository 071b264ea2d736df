// A few consecutive tokens of one value head, read together and made ready for the state's step.
#pragma once

#include "../../common/vector/stream.h"
#include "../gates/channels.h"
#include "../gates/maths.h"
#include "state.h"
#include "unit_rows.h"

namespace mindspeed_ops {

// With A_log and dt_bias, g and beta are the a and b that the gates are computed from. In KDA the two
// serve only g.
struct TokenTensors {
    GM_ADDR q;
    GM_ADDR k;
    GM_ADDR v;
    GM_ADDR g;
    GM_ADDR beta;
    GM_ADDR aLog;
    GM_ADDR dtBias;
    GM_ADDR o;
};

template <bool perChannel>
class DeltaTokens {
public:
    __aicore__ __inline__ DeltaTokens(AscendC::TPipe& pipe, const RecurrenceTiling& t, const TokenTensors& tensors)
        : t_(t),
          qIn_(pipe, {tensors.q, t.keyWidth, t.type}, t.keyTile),
          kIn_(pipe, {tensors.k, t.keyWidth, t.type}, t.keyTile),
          vIn_(pipe, {tensors.v, t.valueWidth, t.type}, t.valueTile),
          gIn_(pipe, {tensors.g, t.valueHeads * DecayShape(t).cols, t.gType}, DecayShape(t)),
          betaIn_(pipe, {tensors.beta, t.valueHeads, t.betaType}, t.gateTile),
          oOut_(pipe, {tensors.o, t.valueHeads * t.valueDim, t.type}, t.valueTile),
          gates_(pipe, t.gateTile, {tensors.aLog, t.valueHeads, t.aLogType},
                 {tensors.dtBias, t.valueHeads, t.dtBiasType}),
          channelGate_(pipe, t.keyTile, t.channelGate, tensors.aLog, tensors.dtBias, t.keyTile.cols),
          unitRows_(pipe, t.keyTile),
          q_(AllocateTile(pipe, t.keyTile)),
          k_(AllocateTile(pipe, t.keyTile)),
          v_(AllocateTile(pipe, t.valueTile)),
          gate_(AllocateTile(pipe, t.gateTile)),
          gateRow_(AllocateFloats(pipe, t.gateTile.rows)),
          decays_(AllocateFloats(
              pipe, perChannel ? t.keyTile.rows * t.keyTile.pitch : RoundUp(t.gateTile.rows, 8) * kBlockFloats)),
          betas_(AllocateFloats(pipe, RoundUp(t.gateTile.rows, 8) * kBlockFloats)) {}

    // `strip` is a range of the head's V columns.
    __aicore__ __inline__ void BeginHead(int64_t head, const Range& strip) {
        head_ = head;
        strip_ = strip;
        held_ = {0, 0};
        if constexpr (perChannel) {
            if (channelGate_.Present()) channelGate_.LoadHead(head, {0, t_.keyTile.cols});
        } else {
            if (gates_.Present()) gates_.LoadHeads({head, head + 1});
        }
    }

    // The caller takes and finishes each token in turn. It goes on at least up to `end`.
    __aicore__ __inline__ DeltaToken Take(int64_t token, int64_t end) {
        if (token >= held_.end) Read({token, Least<int64_t>(token + t_.keyTile.rows, end)});
        const uint32_t row = static_cast<uint32_t>(token - held_.begin);
        return {q_[row * t_.keyTile.pitch], k_[row * t_.keyTile.pitch], v_[row * t_.valueTile.pitch],
                decays_[row * (perChannel ? t_.keyTile.pitch : kBlockFloats)], betas_[row * kBlockFloats]};
    }

    __aicore__ __inline__ void Finish(int64_t token) {
        if (token + 1 == held_.end) oOut_.Put(v_, ValueTile(0));
    }

private:
    __aicore__ __inline__ static const TileShape& DecayShape(const RecurrenceTiling& t) {
        return perChannel ? t.keyTile : t.gateTile;
    }

    __aicore__ __inline__ Tile HeldTile(int64_t col, int64_t cols, const TileShape& shape) const {
        return {held_.begin, col, static_cast<uint32_t>(held_.Size()), static_cast<uint32_t>(cols), shape.pitch};
    }

    __aicore__ __inline__ Tile KeyTile(int64_t start, int64_t group) const {
        return HeldTile(start + head_ / group * t_.keyTile.cols, t_.keyTile.cols, t_.keyTile);
    }

    __aicore__ __inline__ Tile ValueTile(int64_t start) const {
        return HeldTile(start + head_ * t_.valueDim + strip_.begin, strip_.Size(), t_.valueTile);
    }

    __aicore__ __inline__ void Request(TileReader& reader, const Tile& tile) {
        reader.Start(tile.Rows(), {tile.col, tile.col + tile.cols});
    }

    __aicore__ __inline__ void Read(const Range& tokens) {
        held_ = tokens;
        const Tile keys = KeyTile(0, t_.group);
        const Tile gates = HeldTile(head_, 1, t_.gateTile);
        Request(qIn_, keys);
        Request(kIn_, KeyTile(t_.keyStart, t_.group));
        Request(gIn_, perChannel ? KeyTile(0, 1) : gates);
        Request(betaIn_, gates);
        Request(vIn_, ValueTile(t_.valueStart));

        qIn_.Next(q_, keys);
        if (t_.normalise) Scale(q_, unitRows_.Factors(q_, keys), keys);
        kIn_.Next(k_, keys);
        if (t_.normalise) Scale(k_, unitRows_.Factors(k_, keys), keys);
        if constexpr (perChannel) {
            TakeChannelGates(keys, gates);
        } else {
            TakeHeadGates(gates);
        }
        SpreadGate(betas_, gates);
        vIn_.Next(v_, ValueTile(0));
    }

    // Each of these two fills decays_, and leaves beta in gate_.
    __aicore__ __inline__ void TakeChannelGates(const Tile& keys, const Tile& gates) {
        gIn_.Next(decays_, keys);
        if (channelGate_.Present()) channelGate_.Apply(decays_, keys);
        AscendC::Exp(decays_, decays_, keys.Count());
        betaIn_.Next(gate_, gates);
        // v has not come yet, so its buffer is free.
        if (t_.betaTop != 0.0f) ScaledSigmoid(gate_, v_, gates.Count(), t_.betaTop, 1.0f);
    }

    __aicore__ __inline__ void TakeHeadGates(const Tile& gates) {
        gIn_.Next(gate_, gates);
        if (gates_.Present()) {
            gates_.AddBias(gate_, gates);
            gates_.ToLogDecay(gate_, gates);
        }
        AscendC::Exp(gate_, gate_, gates.Count());
        SpreadGate(decays_, gates);
        betaIn_.Next(gate_, gates);
        if (gates_.Present()) gates_.ToBeta(gate_, gates);
    }

    // A sum over one lane brings the column's values side by side.
    __aicore__ __inline__ void SpreadGate(const Floats& blocks, const Tile& column) {
        AscendC::WholeReduceSum(gateRow_, gate_, 1, static_cast<int32_t>(column.rows), 1, 1,
                                static_cast<int32_t>(column.pitch / kBlockFloats));
        Spread(blocks, gateRow_, column);
    }

    const RecurrenceTiling& t_;
    TileReader qIn_;
    TileReader kIn_;
    TileReader vIn_;
    TileReader gIn_;
    TileReader betaIn_;
    TileWriter oOut_;
    DeltaGates gates_;
    ChannelGate channelGate_;
    UnitRows unitRows_;
    const Floats q_;
    const Floats k_;
    const Floats v_;
    const Floats gate_;
    const Floats gateRow_;
    const Floats decays_;
    const Floats betas_;
    int64_t head_ = 0;
    Range strip_{};
    Range held_{};
};

}  // namespace mindspeed_ops
