// The forward. A block takes a slice of the tokens, up to 128 at a time, and each of its vector cores half of those.
//
// While the cube multiplies phi by their x, the vector cores sum its squares. They then work out the weights, and read
// x once more, from the L2 cache, to collapse it.
#pragma once

#include "../../common/cube/workspace.h"
#include "../sinkhorn.h"
#include "parts.h"

namespace mindspeed_ops {

// The block's tokens, in nearly equal tiles.
class TokenTiles {
public:
    __aicore__ __inline__ explicit TokenTiles(const MhcPlan& plan)
        : own_(EvenSlice(plan.tokens, BlockIndex(), AscendC::GetBlockNum())) {}

    __aicore__ __inline__ int64_t Count() const { return CeilDiv(own_.Size(), kMhcTileCols); }

    __aicore__ __inline__ Range At(int64_t index) const {
        const Range tile = EvenSlice(own_.Size(), index, Count());
        return {own_.begin + tile.begin, own_.begin + tile.end};
    }

private:
    const Range own_;
};

class Collapse {
public:
    __aicore__ __inline__ static void RunCube(AscendC::TPipe& pipe, const MhcPlan& plan) {
        MhcMultiplier cube(pipe, plan.type);
        CrossCoreRing ring(0, kMhcForwardSlots);
        const int64_t width = WidthOf(plan);
        const Matrix x{At(plan.x), width, plan.type}, parts{At(plan.phiParts), width, plan.type};
        const TokenTiles tiles(plan);
        for (int64_t index = 0; index < tiles.Count(); ++index) {
            const Range tokens = tiles.At(index);
            for (int64_t col = 0; col < width; col += kSumCols) {
                // With a column for each token, the product is in lanes already.
                const Term term{Plain(parts.From(0, col)), Transposed(x.From(tokens.begin, col)),
                                Least(kSumCols, width - col)};
                cube.Multiply({SlotOf(plan.products, ring.NextSlot(), kMhcTileCols, kFloat32), false, &ring},
                              kMhcParts * plan.sinkhorn.mixes, tokens.Size(), term);
            }
        }
        cube.Close();
        ring.Close();
    }

    __aicore__ __inline__ static void RunVector(AscendC::TPipe& pipe, const MhcPlan& plan) {
        Collapse vector(pipe, plan);
        CrossCoreRing ring(0, kMhcForwardSlots);
        const TokenTiles tiles(plan);
        for (int64_t index = 0; index < tiles.Count(); ++index) {
            const Range tile = tiles.At(index), half = EvenSlice(tile.Size(), VectorIndex(), kVectorsPerCube);
            const Range tokens{tile.begin + half.begin, tile.begin + half.end};
            if (!tokens.Empty()) vector.Begin(tokens);
            for (int64_t col = 0; col < WidthOf(plan); col += kSumCols) {
                const Matrix product = SlotOf(plan.products, ring.NextSlot(), kMhcTileCols, kFloat32);
                ring.BeginDrain();
                if (!tokens.Empty()) vector.AddToMixes(product, half);
                ring.EndDrain();
            }
            if (!tokens.Empty()) vector.Finish(tokens);
        }
    }

private:
    // The rounding error of the cube's running sum grows with its length, so wider rows take several products.
    static constexpr int64_t kSumCols = 16384;

    __aicore__ __inline__ Collapse(AscendC::TPipe& pipe, const MhcPlan& plan)
        : plan_(plan),
          n_(plan.sinkhorn.streams),
          mixCount_(plan.sinkhorn.mixes),
          xIn_(pipe, {At(plan.x), plan.hidden, plan.type}, plan.strip),
          streams_(AllocateTile(pipe, plan.strip)),
          hOut_(pipe, {At(plan.hIn), plan.hidden, plan.type}, OneRow(plan.strip, 1)),
          sum_(AllocateFloats(pipe, Greatest(plan.strip.pitch, kRepeatFloats))),
          mixes_(AllocateFloats(pipe, (mixCount_ + 1) * kTokenLanes)),
          io_(pipe, mixCount_ + 1),
          sinkhorn_(pipe, plan.sinkhorn, At(plan.alpha), At(plan.bias)) {}

    __aicore__ __inline__ Floats NormFactors() const { return mixes_[mixCount_ * kTokenLanes]; }

    __aicore__ __inline__ TileWalk StripsOf(int64_t token) const {
        return TileWalk(plan_.strip, StreamRows({token, token + 1}, n_), {0, plan_.hidden});
    }

    // Clears the mixes, and finds the norm's factors.
    __aicore__ __inline__ void Begin(const Range& tokens) {
        AscendC::Duplicate(mixes_, 0.0f, static_cast<int32_t>(mixCount_ * kTokenLanes));
        const Floats factors = NormFactors();
        xIn_.Start(StreamRows(tokens, n_), {0, plan_.hidden});
        for (int64_t token = tokens.begin; token < tokens.end; ++token) {
            AscendC::Duplicate(sum_, 0.0f, kRepeatFloats);
            for (TileWalk walk = StripsOf(token); !walk.Done(); walk.Advance()) {
                const Tile tile = walk.Current();
                xIn_.Next(streams_, tile);
                for (uint32_t row = 0; row < n_; ++row) {
                    const Floats values = streams_[row * tile.pitch];
                    AccumulateDot(sum_, values, values, values, tile.cols);
                }
            }
            SumLanes(factors[token - tokens.begin], sum_, 1);
        }
        // The collapse's first strips come in meanwhile.
        xIn_.Start(StreamRows(tokens, n_), {0, plan_.hidden});
        AscendC::Muls(sum_, factors, plan_.meanFactor, kTokenLanes);
        AscendC::Adds(sum_, sum_, plan_.normEps, kTokenLanes);
        AscendC::Sqrt(sum_, sum_, kTokenLanes);
        AscendC::Duplicate(factors, 1.0f, kTokenLanes);
        AscendC::Div(factors, factors, sum_, kTokenLanes);
    }

    __aicore__ __inline__ void AddToMixes(const Matrix& product, const Range& cols) {
        const Tile tile = LaneTile(mixCount_, cols);
        for (uint32_t part = 0; part < kMhcParts; ++part) {
            Load(io_.Spare(0), product.From(part * mixCount_, 0), tile, io_.Spare(1));
            AscendC::Axpy(mixes_, io_.Spare(0), PartWeight(part), tile.Count());
        }
    }

    __aicore__ __inline__ void Finish(const Range& tokens) {
        Scale(mixes_, EachRow(NormFactors()), LaneTile(mixCount_, tokens));
        Store({At(plan_.saved), plan_.tokens, kFloat32}, mixes_, LaneTile(mixCount_ + 1, tokens), io_.Spare(0));
        sinkhorn_.Compute(mixes_);
        for (uint32_t group = kPost; group < sinkhorn_.Groups(); ++group)
            io_.Write({At(plan_.weights[group]), sinkhorn_.Width(group), kFloat32}, sinkhorn_.Weights(group), tokens);
        for (int64_t token = tokens.begin; token < tokens.end; ++token) {
            float pre[kMaxStreams] = {};
            for (uint32_t i = 0; i < n_; ++i)
                pre[i] = sinkhorn_.Weights(kPre).GetValue(i * kTokenLanes + token - tokens.begin);
            for (TileWalk walk = StripsOf(token); !walk.Done(); walk.Advance()) {
                const Tile tile = walk.Current();
                xIn_.Next(streams_, tile);
                WeightedSum(sum_, streams_, tile, pre);
                hOut_.Put(sum_, RowOf(tile, token));
            }
        }
    }

    const MhcPlan& plan_;
    const uint32_t n_;
    const uint32_t mixCount_;
    TileReader xIn_;
    const Floats streams_;
    TileWriter hOut_;
    const Floats sum_;
    // This holds the mixes in lanes, and then the norm's factors.
    const Floats mixes_;
    LaneIo io_;
    Sinkhorn sinkhorn_;
};

}  // namespace mindspeed_ops
