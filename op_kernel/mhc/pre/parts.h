// Float factors for a cube that takes 16-bit ones. Each becomes three matrices, one below the other:
//
//   parts   against x, which is exact. Each is the rounding error of the one before, scaled up so that it stays in the
//           range of fp16. Their three products are weighed and added in float.
//   terms   against each other, in bf16. (hi, hi, lo) times (hi, lo, hi) is one product, good to 16 bits.
#pragma once

#include "../../common/cube/block_multiplier.h"
#include "../lanes.h"
#include "plan.h"

namespace mindspeed_ops {

using MhcMultiplier = BlockMultiplier<kMhcTileRows, kMhcTileCols, 256>;
static_assert(kMhcParts * kMaxMixes <= kMhcTileRows, "a product must hold all the parts");

// In fp16 these carry a factor of up to 2^26, to within 2^-37.
constexpr float kFirstPartWeight = 1024.0f;
constexpr float kPartRatio = 2048.0f;

__aicore__ __inline__ float PartWeight(uint32_t part) {
    return part == 0   ? kFirstPartWeight
           : part == 1 ? kFirstPartWeight / kPartRatio
                       : kFirstPartWeight / kPartRatio / kPartRatio;
}

__aicore__ __inline__ int64_t WidthOf(const MhcPlan& plan) {
    return plan.sinkhorn.streams * plan.hidden;
}

__aicore__ __inline__ Range VectorSlice(int64_t total) {
    return EvenSlice(total, AscendC::GetBlockIdx(), AscendC::GetBlockNum() * kVectorsPerCube);
}

// Both ways leave the values as they are.
class Splitter {
public:
    // Each of the three buffers holds a tile.
    __aicore__ __inline__ Splitter(uint32_t mixes, const Floats& rest, const Floats& rounded, const Floats& raw)
        : mixes_(mixes), rest_(rest), rounded_(rounded), raw_(raw) {}

    __aicore__ __inline__ void StoreParts(const Matrix& dst, const Floats& values, const Tile& tile) const {
        AscendC::Muls(rest_, values, 1.0f / kFirstPartWeight, tile.Count());
        for (uint32_t part = 0; part < kMhcParts; ++part) {
            Store(dst.From(part * mixes_, 0), rest_, tile, raw_);
            dst.ToFloats(rounded_, raw_.ReinterpretCast<uint8_t>(), tile);
            AscendC::Sub(rest_, rest_, rounded_, tile.Count());
            AscendC::Muls(rest_, rest_, kPartRatio, tile.Count());
        }
    }

    // `low` says which of the second and the third is lo.
    __aicore__ __inline__ void StoreTerms(GM_ADDR data, int64_t width, const Floats& values, const Tile& tile,
                                          uint32_t low) const {
        const Matrix dst{data, width, kBFloat16};
        dst.FromFloats(raw_.ReinterpretCast<uint8_t>(), values, tile);
        dst.ToFloats(rounded_, raw_.ReinterpretCast<uint8_t>(), tile);
        AscendC::Sub(rest_, values, rounded_, tile.Count());
        for (uint32_t term = 0; term < kMhcParts; ++term)
            Store(dst.From(term * mixes_, 0), term == low ? rest_ : values, tile, raw_);
    }

    // This vector core's share of phi, in tiles of up to `floats` elements, through `values`.
    template <bool asTerms>
    __aicore__ __inline__ void SplitPhi(const MhcPlan& plan, const Floats& values, uint32_t floats) const {
        const int64_t width = WidthOf(plan);
        const uint32_t cols = floats / mixes_ / kTokenLanes * kTokenLanes;
        const Range strips = VectorSlice((width + cols - 1) / cols);
        const Range own{strips.begin * cols, Least<int64_t>(strips.end * cols, width)};
        for (TileWalk walk({mixes_, cols, cols, 1}, {0, mixes_}, own); !walk.Done(); walk.Advance()) {
            Load(values, {At(plan.phi), width, plan.phiType}, walk.Current(), raw_);
            if constexpr (asTerms) {
                StoreTerms(At(plan.phiParts), width, values, walk.Current(), 2);
            } else {
                StoreParts({At(plan.phiParts), width, plan.type}, values, walk.Current());
            }
        }
    }

private:
    const uint32_t mixes_;
    const Floats rest_;
    const Floats rounded_;
    const Floats raw_;
};

// The forward's first launch. It is a launch of its own since every block reads all of phi.
struct SplitPhi {
    __aicore__ __inline__ static void RunCube(AscendC::TPipe&, const MhcPlan&) {}

    __aicore__ __inline__ static void RunVector(AscendC::TPipe& pipe, const MhcPlan& plan) {
        constexpr uint32_t kFloats = 9216;
        const Floats all = AllocateFloats(pipe, 4 * kFloats);
        Splitter(plan.sinkhorn.mixes, all[kFloats], all[2 * kFloats], all[3 * kFloats])
            .SplitPhi<false>(plan, all, kFloats);
    }
};

}  // namespace mindspeed_ops
