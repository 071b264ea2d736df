// What apply_rotary's kernels share: tiles of heads from a strided tensor, and finding each channel's partner.
#pragma once

#include "../common/vector/broadcast.h"
#include "../common/vector/lanes.h"
#include "../common/vector/matrix.h"
#include "rotary_tiling.h"

namespace mindspeed_ops {

// In the unified buffer it has a row for each head of each token.
struct HeadTile {
    int64_t batch;
    int64_t token;
    int64_t head;
    uint32_t tokens;
    uint32_t heads;
};

class RotaryHeads {
protected:
    __aicore__ __inline__ RotaryHeads(AscendC::TPipe& pipe, const RotaryTiling& tiling)
        : t_(tiling),
          tileShape_{tiling.tileTokens * tiling.tileHeads, tiling.channels, tiling.pitch, 2},
          tableShape_{tiling.tileTokens, tiling.rotary, tiling.pitch, 2},
          signs_(AllocateFloats(pipe, tiling.pitch)) {
        AscendC::Duplicate(signs_, 1.0f, static_cast<int32_t>(t_.pitch));
        if (t_.interleaved) {
            for (uint32_t c = 0; c < t_.rotary; c += 2) signs_.SetValue(c, -1.0f);
        } else {
            AscendC::Duplicate(signs_, -1.0f, static_cast<int32_t>(t_.rotary / 2));
        }
        if (t_.alignedHalves) return;
        partners_ = AllocateTile(pipe, tileShape_);
        ListPartners(AllocateTile(pipe, tileShape_).ReinterpretCast<int32_t>());
    }

    __aicore__ __inline__ HeadTile TileAt(int64_t batch, const Range& tokens, int64_t head) const {
        return {batch, tokens.begin, head, static_cast<uint32_t>(tokens.Size()),
                static_cast<uint32_t>(Least<int64_t>(t_.tileHeads, t_.heads - head))};
    }

    // This gives the same rows as a tile of the dense [B * S * H, D].
    __aicore__ __inline__ Tile DenseRows(const HeadTile& tile) const {
        return {(tile.batch * t_.length + tile.token) * t_.heads + tile.head, 0, tile.tokens * tile.heads, t_.channels,
                t_.pitch};
    }

    __aicore__ __inline__ Tile TableRows(const HeadTile& tile) const {
        return {tile.batch * t_.tableLength + tile.token, 0, tile.tokens, t_.rotary, t_.pitch};
    }

    // One copy if the rows are evenly spaced, and otherwise one for each token or each head, whichever are fewer.
    __aicore__ __inline__ void CopyHeadsIn(const Bytes& dst, GM_ADDR data, const HeadStrides& strides,
                                           const HeadTile& tile) const {
        const int64_t first = tile.batch * strides.batch + tile.token * strides.token + tile.head * strides.head;
        const bool even = strides.token == tile.heads * strides.head;
        const bool byHead = !even && tile.heads < tile.tokens;
        const Matrix source{data, byHead ? strides.token : strides.head, t_.xType};
        const uint32_t copies = even ? 1 : Least(tile.heads, tile.tokens), rows = tile.tokens * tile.heads / copies;
        const uint32_t localStep = (byHead ? 1 : tile.heads) * t_.pitch * source.ElementBytes();
        for (uint32_t i = 0; i < copies; ++i) {
            source.CopyIn(dst[i * localStep], {0, first + i * (byHead ? strides.head : strides.token), rows,
                                               t_.channels, (byHead ? tile.heads : 1) * t_.pitch});
        }
    }

    // Floats are used in place, and other types are cast into `buffer`.
    __aicore__ __inline__ static Floats AsFloats(const Bytes& raw, FloatType type, const Floats& buffer,
                                                 const Tile& tile) {
        if (type == kFloat32) return raw.ReinterpretCast<float>();
        Matrix{nullptr, 0, type}.ToFloats(buffer, raw, tile);
        return buffer;
    }

    // The result holds the partners of a tile's first channels. With aligned halves, those of the second half are at
    // `src`.
    __aicore__ __inline__ Floats Partners(const Floats& src, const Tile& tile) const {
        if (t_.alignedHalves) return src[t_.rotary / 2];
        AscendC::Gather(partners_, src, offsets_, 0, static_cast<uint32_t>(tile.Count()));
        return partners_;
    }

    __aicore__ __inline__ uint32_t PartneredChannels() const { return t_.alignedHalves ? t_.rotary / 2 : t_.rotary; }

    const RotaryTiling& t_;
    const TileShape tileShape_;
    const TileShape tableShape_;
    // -1 for the first channel of a pair, and 1 for the second.
    const Floats signs_;

private:
    // The scalar unit writes the offsets of one row, and the vector unit doubles them.
    __aicore__ __inline__ void ListPartners(const AscendC::LocalTensor<int32_t>& offsets) {
        const uint32_t count = tileShape_.rows * t_.pitch, half = t_.rotary / 2;
        for (uint32_t c = 0; c < t_.pitch; ++c) {
            const uint32_t partner = c >= t_.rotary ? 0 : t_.interleaved ? c ^ 1 : c < half ? c + half : c - half;
            offsets.SetValue(c, static_cast<int32_t>(partner * sizeof(float)));
        }
        for (uint32_t done = t_.pitch; done < count; done *= 2) {
            AscendC::Adds(offsets[done], offsets, static_cast<int32_t>(done * sizeof(float)),
                          static_cast<int32_t>(Least(done, count - done)));
        }
        offsets_ = offsets.ReinterpretCast<uint32_t>();
    }

    Floats partners_;
    AscendC::LocalTensor<uint32_t> offsets_;
};

}  // namespace mindspeed_ops
