// What the rotary's forward and backward share: the split of the work, the tables, and the rotation itself.
#pragma once

#include "../common/vector/broadcast.h"
#include "../common/vector/stream.h"
#include "rope_tiling.h"

namespace mindspeed_ops {

// Offsets for Gather: element i takes element `source(i)`, which grows by a fixed amount every eight.
// The scalar unit writes eight entries, and the vector unit doubles them.
enum class Shuffle { kSwapPairs, kEachTwice, kEveryOther };

template <Shuffle shuffle>
__aicore__ __inline__ int32_t SourceBytes(uint32_t i) {
    const uint32_t source = shuffle == Shuffle::kSwapPairs ? i ^ 1 : shuffle == Shuffle::kEachTwice ? i / 2 : i * 2;
    return static_cast<int32_t>(source * sizeof(float));
}

template <Shuffle shuffle>
__aicore__ __inline__ AscendC::LocalTensor<uint32_t> ShuffleOffsets(AscendC::TPipe& pipe, uint32_t count) {
    const AscendC::LocalTensor<int32_t> offsets = AllocateFloats(pipe, count).ReinterpretCast<int32_t>();
    for (uint32_t i = 0; i < kBlockFloats; ++i) offsets.SetValue(i, SourceBytes<shuffle>(i));
    for (uint32_t done = kBlockFloats; done < count; done *= 2) {
        AscendC::Adds(offsets[done], offsets, SourceBytes<shuffle>(done) - SourceBytes<shuffle>(0),
                      static_cast<int32_t>(Least(done, count - done)));
    }
    return offsets.ReinterpretCast<uint32_t>();
}

class RopeBase {
protected:
    // `direction` is 1, or -1 to rotate the other way.
    __aicore__ __inline__ RopeBase(AscendC::TPipe& pipe, const RopeTiling& tiling, GM_ADDR cos, GM_ADDR sin,
                                   float direction)
        : t_(tiling),
          tokens_(CoreSlice(tiling.tokens)),
          pairs_{0, tiling.table.cols},
          rotary_{tiling.first, tiling.first + tiling.tile.cols},
          bandFloats_(tiling.table.rows * tiling.tile.pitch),
          cosIn_(pipe, {cos, tiling.table.cols, tiling.tableType}, tiling.table),
          sinIn_(pipe, {sin, tiling.table.cols, tiling.tableType}, tiling.table),
          values_(AllocateTile(pipe, tiling.tile)),
          swapped_(AllocateTile(pipe, tiling.tile)),
          halves_(AllocateFloats(pipe, bandFloats_)),
          cos_(AllocateFloats(pipe, bandFloats_)),
          sin_(AllocateFloats(pipe, bandFloats_)),
          signs_(AllocateFloats(pipe, kBlockFloats)) {
        cosIn_.Start(tokens_, pairs_);
        sinIn_.Start(tokens_, pairs_);
        for (uint32_t i = 0; i < kBlockFloats; ++i) signs_.SetValue(i, i % 2 == 0 ? -direction : direction);
        swapPairs_ = ShuffleOffsets<Shuffle::kSwapPairs>(pipe, tiling.tile.rows * tiling.tile.pitch);
        eachTwice_ = ShuffleOffsets<Shuffle::kEachTwice>(pipe, bandFloats_);
    }

    // A band is a tile of cos and sin: some tokens. Returns the rows of their heads.
    __aicore__ __inline__ Range RowsOf(const Tile& band) const {
        return {band.row * t_.heads, (band.row + band.rows) * t_.heads};
    }

    // Widens each pair's c and s to (c, c) and (-s, s).
    __aicore__ __inline__ void LoadTables(const Tile& band) {
        const Tile wide{band.row, 0, band.rows, t_.tile.cols, t_.tile.pitch};
        cosIn_.Next(halves_, band);
        AscendC::Gather(cos_, halves_, eachTwice_, 0, static_cast<uint32_t>(wide.Count()));
        sinIn_.Next(halves_, band);
        AscendC::Gather(sin_, halves_, eachTwice_, 0, static_cast<uint32_t>(wide.Count()));
        const auto count = static_cast<uint32_t>(wide.Count());
        Scale(sin_, PerRow(signs_), {0, 0, 1, count, count});
    }

    __aicore__ __inline__ void SwapPairs(const Tile& tile) {
        AscendC::Gather(swapped_, values_, swapPairs_, 0, static_cast<uint32_t>(tile.Count()));
    }

    // This rotates values_, after SwapPairs.
    __aicore__ __inline__ void Rotate(const Tile& tile, const Tile& band) {
        for (int64_t row = tile.row; row < tile.Rows().end;) {
            const Part part = PartAt(row, tile, band);
            const Operand values = Full(values_[part.inTile], tile);
            Scale(values.data, TableOf(cos_, part), part.tile);
            Elementwise<Arithmetic::kMulAdd>(values, Full(swapped_[part.inTile], tile), TableOf(sin_, part), part.tile);
            row += part.tile.rows;
        }
    }

    // Rows that one sweep can take: the heads of a token or, with one head, all of them.
    struct Part {
        Tile tile;
        uint32_t inTile;
        uint32_t inBand;
    };

    __aicore__ __inline__ Part PartAt(int64_t row, const Tile& tile, const Tile& band) const {
        const int64_t token = row / t_.heads;
        const int64_t end = t_.heads == 1 ? tile.Rows().end : Least((token + 1) * t_.heads, tile.Rows().end);
        return {tile.WithRows({row, end}), static_cast<uint32_t>(row - tile.row) * tile.pitch,
                static_cast<uint32_t>(token - band.row) * tile.pitch};
    }

    // The part's rows of a buffer that has a row for each token of the band.
    __aicore__ __inline__ Operand TableOf(const Floats& table, const Part& part) const {
        return t_.heads == 1 ? Full(table[part.inBand], part.tile) : EachRow(table[part.inBand]);
    }

    const RopeTiling& t_;
    const Range tokens_;
    const Range pairs_;
    const Range rotary_;
    const uint32_t bandFloats_;
    TileReader cosIn_;
    TileReader sinIn_;
    const Floats values_;
    const Floats swapped_;
    // Room for two tiles of cos or sin.
    const Floats halves_;

private:
    const Floats cos_;
    const Floats sin_;
    const Floats signs_;
    AscendC::LocalTensor<uint32_t> swapPairs_;
    AscendC::LocalTensor<uint32_t> eachTwice_;
};

}  // namespace mindspeed_ops
