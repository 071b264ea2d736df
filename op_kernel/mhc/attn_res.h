// What the forward and the backward of the attention over residuals share: the softmax over a token's sources.
#pragma once

#include "../common/vector/broadcast.h"
#include "../common/vector/sort.h"
#include "../common/vector/tile_io.h"
#include "attn_res_tiling.h"

namespace mindspeed_ops {

static_assert(kSourceTileElements <= TileIo::kElements);

// The sources, or their gradients.
struct Sources {
    GM_ADDR prefixSum;
    GM_ADDR blocks;

    // A source is a matrix of [tokens, cols].
    __aicore__ __inline__ Matrix At(uint32_t source, const AttnResTiling& plan) const {
        if (source == plan.blocks) return {prefixSum, plan.cols, plan.type};
        return Matrix{blocks, plan.blocks * plan.cols, plan.type}.From(0, source * plan.cols);
    }
};

// A table has a row for each source, and a column for each token of a band.
class SourceSoftmax {
public:
    __aicore__ __inline__ SourceSoftmax(AscendC::TPipe& pipe, const AttnResTiling& plan, const Sources& sources)
        : io(pipe),
          table{0, 0, plan.blocks + 1, kBandTokens, kBandTokens},
          weight(AllocateFloats(pipe, plan.weightFloats + kBankSkewFloats)),
          x(AllocateTile(pipe, plan.tile)),
          scores(AllocateFloats(pipe, kSums * table.Count())),
          rms(scores[table.Count()]),
          upstreamDots(scores[2 * table.Count()]),
          probs(AllocateFloats(pipe, kSums * table.Count())),
          plan_(plan),
          sources_(sources),
          scratch_(AllocateFloats(pipe, RowDotScratchFloats(plan.tile))),
          perToken_(AllocateFloats(pipe, kBandTokens)),
          blocks_(AllocateFloats(pipe, kBandTokens * kBlockFloats)) {}

    __aicore__ __inline__ TileWalk Strips(const Range& tokens) const { return {plan_.tile, tokens, {0, plan_.cols}}; }

    __aicore__ __inline__ void LoadWeight(GM_ADDR projWeight, GM_ADDR normWeight) {
        for (TileWalk walk = Strips({0, 1}); !walk.Done(); walk.Advance()) {
            const Tile strip = walk.Current();
            io.Read(weight[strip.col], {projWeight, plan_.cols, plan_.weightType}, strip);
            io.Read(x, {normWeight, plan_.cols, plan_.weightType}, strip);
            AscendC::Mul(weight[strip.col], weight[strip.col], x, strip.cols);
        }
        Continue(weight.ReinterpretCast<int32_t>(), plan_.tile.pitch, 0, plan_.tile.rows * plan_.tile.pitch);
    }

    __aicore__ __inline__ void Read(uint32_t source, const Tile& tile) { io.Read(x, sources_.At(source, plan_), tile); }

    // Fills the tables for a band of tokens. If dy is present, its strips pass through `upstream`.
    __aicore__ __inline__ void Run(const Range& tokens, const Matrix& dy, const Floats& upstream) {
        const int32_t size = table.Count();
        const Floats& stripSums = probs;
        AscendC::Duplicate(scores, 0.0f, kSums * size);
        AscendC::Duplicate(stripSums, 0.0f, kSums * size);
        for (TileWalk walk = Strips(tokens); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            const Floats partners[kSums] = {weight[tile.col], x, upstream};
            if (dy.Present()) io.Read(upstream, dy, tile);
            for (uint32_t source = 0; source < table.rows; ++source) {
                Read(source, tile);
                for (uint32_t sum = 0; sum < kSums - !dy.Present(); ++sum)
                    RowDots(stripSums[sum * size + source * kBandTokens], x, partners[sum], scratch_, tile);
            }
            AscendC::Add(scores, scores, stripSums, kSums * size);
        }

        AscendC::Muls(rms, rms, plan_.inverseCols, size);
        AscendC::Adds(rms, rms, plan_.eps, size);
        AscendC::Sqrt(rms, rms, size);
        AscendC::Div(scores, scores, rms, size);
        Across<Arithmetic::kSub>(probs, scores, Fold<Arithmetic::kMax>(scores, -__builtin_inff()));
        AscendC::Exp(probs, probs, size);
        Across<Arithmetic::kDiv>(probs, probs, Fold<Arithmetic::kAdd>(probs, 0.0f));
    }

    // Each token's sum or maximum over the sources.
    template <Arithmetic op>
    __aicore__ __inline__ const Floats& Fold(const Floats& values, float start) const {
        AscendC::Duplicate(perToken_, start, kBandTokens);
        Elementwise<op>(EachRow(perToken_), Full(values, table), EachRow(perToken_), table);
        return perToken_;
    }

    template <Arithmetic op>
    __aicore__ __inline__ void Across(const Floats& dst, const Floats& values, const Floats& perToken) const {
        Elementwise<op>(Full(dst, table), Full(values, table), EachRow(perToken), table);
    }

    // A source's row of a table, as factors for the rows of a tile. It lasts until the next call.
    __aicore__ __inline__ Operand Factors(const Floats& values, uint32_t source, const Tile& tile) const {
        Spread(blocks_, values[source * kBandTokens], tile);
        return PerRow(blocks_);
    }

    TileIo io;
    const Tile table;
    // norm_weight * proj_weight, and the tile that was last read.
    const Floats weight, x;
    // The tables. The first three lie together, and start as a source's dot products with the weight, itself and dy.
    const Floats scores, rms, upstreamDots, probs;

private:
    static constexpr uint32_t kSums = 3;

    const AttnResTiling& plan_;
    const Sources sources_;
    const Floats scratch_, perToken_, blocks_;
};

}  // namespace mindspeed_ops
