// The backward's two large results, from what Coefficients wrote. For stream i:
//
//   dphi[:, i] = c^T x[i]        dx[i] = c phi[:, i] + pre[i] * dh_in + s * x[i]
//
// A block takes strips of 128 columns, over all the tokens, so no sum crosses blocks. The cube hands each product to
// the vector cores, which take half of its rows each. Either result may be left out.
#pragma once

#include "../../common/cube/workspace.h"
#include "../../common/vector/broadcast.h"
#include "../../common/vector/lanes.h"
#include "../../common/vector/stream.h"
#include "parts.h"

namespace mindspeed_ops {

class Gradients {
public:
    __aicore__ __inline__ static void RunCube(AscendC::TPipe& pipe, const MhcPlan& plan) {
        // Terms are bf16, so beside an x of fp16 each result has a launch of its own.
        MhcMultiplier cube(pipe, plan.dx != 0 ? kBFloat16 : plan.type);
        CrossCoreRing ring(0, kMhcBackwardSlots);
        const int64_t width = WidthOf(plan), depth = kMhcParts * plan.sinkhorn.mixes;
        const Factor x{At(plan.x), width, false}, phi{At(plan.phiParts), width, false};
        const Factor cParts{At(plan.cParts), plan.tokens, false}, cTerms{At(plan.cTerms), plan.tokens, true};
        for (Range strips = OwnStrips(plan); !strips.Empty() && plan.tokens > 0; ++strips.begin) {
            const Range cols = Strip(plan, strips.begin).InRow(plan);
            // The product before the first token is that of dphi.
            for (int64_t token = plan.dphi != 0 ? -kTokens : 0; token < (plan.dx != 0 ? plan.tokens : 0);
                 token += kTokens) {
                const Term term = token < 0 ? Term{cParts, x.From(0, cols.begin), plan.tokens}
                                            : Term{cTerms.From(token, 0), phi.From(0, cols.begin), depth};
                cube.Multiply({SlotOf(plan.products, ring.NextSlot(), kMhcTileCols, kFloat32), false, &ring},
                              token < 0 ? depth : Least(kTokens, plan.tokens - token), cols.Size(), term);
            }
        }
        cube.Close();
        ring.Close();
    }

    __aicore__ __inline__ static void RunVector(AscendC::TPipe& pipe, const MhcPlan& plan) {
        Gradients vector(pipe, plan);
        for (Range strips = OwnStrips(plan); !strips.Empty(); ++strips.begin) {
            const Strip strip(plan, strips.begin);
            if (plan.dphi != 0) vector.FinishDphi(strip);
            for (int64_t token = 0; plan.dx != 0 && token < plan.tokens; token += kTokens)
                vector.FinishDx(strip, {token, Least(token + kTokens, plan.tokens)});
        }
    }

private:
    static constexpr int64_t kTokens = kVectorsPerCube * kTokenLanes;
    static constexpr uint32_t kBandRows = kTokenLanes / 2;

    // Strips of the same columns of h_in are neighbours, so that all but the first find dh_in in the cache.
    struct Strip {
        __aicore__ __inline__ Strip(const MhcPlan& plan, int64_t index)
            : stream(index % plan.sinkhorn.streams),
              cols(StripAt(index / plan.sinkhorn.streams, plan.hidden, kMhcTileCols)) {}

        __aicore__ __inline__ Range InRow(const MhcPlan& plan) const {
            return {stream * plan.hidden + cols.begin, stream * plan.hidden + cols.end};
        }

        int64_t stream;
        Range cols;
    };

    __aicore__ __inline__ static Range OwnStrips(const MhcPlan& plan) {
        return EvenSlice(plan.sinkhorn.streams * CountStrips(plan.hidden, kMhcTileCols), BlockIndex(),
                         AscendC::GetBlockNum());
    }

    __aicore__ __inline__ static TileShape Band(uint32_t depth) {
        return {kBandRows, kMhcTileCols, kMhcTileCols, depth};
    }

    __aicore__ __inline__ Gradients(AscendC::TPipe& pipe, const MhcPlan& plan)
        : plan_(plan),
          ring_(0, kMhcBackwardSlots),
          productIn_(pipe, SlotOf(plan.products, 0, kMhcTileCols, kFloat32), Band(2)),
          xIn_(pipe, {At(plan.x), WidthOf(plan), plan.type}, Band(2)),
          dhIn_(pipe, {At(plan.hIn), plan.hidden, plan.hIn != 0 ? plan.type : kAbsent}, Band(2)),
          factorsIn_(pipe, {At(plan.factors), plan.tokens, kFloat32}, {2, kTokenLanes, kTokenLanes, 1}),
          dxOut_(pipe, {At(plan.dx), WidthOf(plan), plan.type}, Band(2)),
          dphiOut_(pipe, {At(plan.dphi), WidthOf(plan), plan.phiType}, Band(1)),
          sum_(AllocateTile(pipe, Band(1))),
          values_(AllocateTile(pipe, Band(1))),
          factors_(AllocateFloats(pipe, 2 * kTokenLanes * kBlockFloats)) {}

    // The ring's slots lie one below the other.
    __aicore__ __inline__ int64_t NextSlotRow() { return ring_.NextSlot() * kMhcTileRows; }

    __aicore__ __inline__ void FinishDphi(const Strip& strip) {
        const uint32_t mixes = plan_.sinkhorn.mixes, parts = plan_.tokens > 0 ? kMhcParts : 0;
        const int64_t slotRow = NextSlotRow();
        if (parts > 0) ring_.BeginDrain();
        for (TileWalk walk(Band(1), EvenSlice(mixes, VectorIndex(), kVectorsPerCube), strip.InRow(plan_)); !walk.Done();
             walk.Advance()) {
            const Tile band = walk.Current();
            AscendC::Duplicate(sum_, 0.0f, band.Count());
            for (uint32_t part = 0; part < parts; ++part) {
                const int64_t row = slotRow + part * mixes + band.row;
                productIn_.Start({row, row + band.rows}, {0, band.cols});
                productIn_.Next(values_, band);
                AscendC::Axpy(sum_, values_, PartWeight(part), band.Count());
            }
            dphiOut_.Put(sum_, band);
        }
        if (parts > 0) ring_.EndDrain();
    }

    __aicore__ __inline__ void FinishDx(const Strip& strip, const Range& tile) {
        const Range half = EvenSlice(tile.Size(), VectorIndex(), kVectorsPerCube), cols = strip.InRow(plan_);
        const Range tokens{tile.begin + half.begin, tile.begin + half.end};
        const int64_t slotRow = NextSlotRow();
        factorsIn_.Start({2 * strip.stream, 2 * strip.stream + 2}, tokens);
        xIn_.Start(tokens, cols);
        dhIn_.Start(tokens, strip.cols);
        ring_.BeginDrain();
        // Both bands are asked for at once, so the slot is free as soon as they are in.
        productIn_.Start({slotRow + half.begin, slotRow + half.end}, {0, cols.Size()});
        ring_.EndDrain();
        if (tokens.Empty()) return;
        factorsIn_.Next(values_, LaneTile(2, tokens));
        Spread(factors_, values_, {0, 0, 2 * kTokenLanes, 1, 1});
        for (TileWalk walk(Band(2), tokens, cols); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            const Floats pre = factors_[(band.row - tokens.begin) * kBlockFloats];
            productIn_.Next(sum_, band);
            xIn_.Next(values_, band);
            AddScaled(pre[kTokenLanes * kBlockFloats], band);
            if (dhIn_.Present()) {
                dhIn_.Next(values_, band);
                AddScaled(pre, band);
            }
            dxOut_.Put(sum_, band);
        }
    }

    __aicore__ __inline__ void AddScaled(const Floats& blocks, const Tile& band) {
        Elementwise<Arithmetic::kMulAdd>(Full(sum_, band), Full(values_, band), PerRow(blocks), band);
    }

    const MhcPlan& plan_;
    CrossCoreRing ring_;
    TileReader productIn_;
    TileReader xIn_;
    TileReader dhIn_;
    TileReader factorsIn_;
    TileWriter dxOut_;
    TileWriter dphiOut_;
    const Floats sum_;
    const Floats values_;
    // A block for each token's pre, and then for each token's s.
    const Floats factors_;
};

}  // namespace mindspeed_ops
