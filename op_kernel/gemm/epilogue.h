// How a GEMM's tiles reach d.
//
// The cube writes d itself, or adds to it. It hands a tile of floats to the vector cores, which take half the rows
// each, if they are to add c or to scale, or if the tile ends inside a fractal. They also write what has no product.
#pragma once

#include "../common/cube/block_multiplier.h"
#include "../common/cube/workspace.h"
#include "../common/vector/tile_io.h"
#include "products.h"

namespace mindspeed_ops {

__aicore__ __inline__ float ReadFloat(uint64_t address) {
    return Global<float>(At(address)).GetValue(0);
}

// The tile's part of c or d.
__aicore__ __inline__ Matrix ResultPart(const GemmPlan& plan, const GemmTile& tile, uint64_t address, FloatType type) {
    return Matrix{At(address), plan.d.pitch, type}.From(tile.rows.begin, tile.resultOffset + tile.cols.begin);
}

// The ring of tiles that the cube cannot finish. It takes cross-core flags 0 and 1.
class HandOver : public CrossCoreRing {
public:
    __aicore__ __inline__ explicit HandOver(const Region& slots) : CrossCoreRing(0, kGemmHandOvers), slots_(slots) {}

    __aicore__ __inline__ static bool Takes(const GemmPlan& plan, const GemmTile& tile) {
        return (plan.cType != kAbsent && !plan.addsToD) || plan.multiplier != 0 || tile.N() % kPitchMultiple != 0;
    }

    __aicore__ __inline__ Matrix Next(const GemmTile& tile) {
        return SlotOf(slots_, NextSlot(), RoundUp(tile.N(), kPitchMultiple), kFloat32);
    }

    // The cube writes the tile there. It asks once for each.
    __aicore__ __inline__ Destination DestinationOf(const GemmPlan& plan, const GemmTile& tile) {
        if (Takes(plan, tile)) return {Next(tile), false, this};
        return {ResultPart(plan, tile, plan.d.address, plan.dType), plan.addsToD};
    }

private:
    Region slots_;
};

// The vector cores' side. `Io` reads and writes bands as TileIo does, and `scratch` has room for two of them.
template <typename Io>
class Epilogue {
public:
    static constexpr uint32_t kScratchFloats = 2 * TileIo::kElements + kBankSkewFloats;

    __aicore__ __inline__ Epilogue(const Region& products, Io& io, const Floats& scratch)
        : handOver_(products), io_(io), sum_(scratch), product_(scratch[TileIo::kElements + kBankSkewFloats]) {}

    // Call this for each of the block's tiles, in order.
    __aicore__ __inline__ void Finish(const GemmPlan& plan, const GemmTile& tile) {
        const bool hasProduct = !tile.depth.Empty();
        const bool keepsD = plan.c == plan.d.address && plan.multiplier == 0;
        if (hasProduct ? !HandOver::Takes(plan, tile) : keepsD) return;
        const float scale = plan.multiplier == 0 ? 1.0f : ReadFloat(plan.multiplier) / ReadFloat(plan.divisor);
        const Matrix c = ResultPart(plan, tile, plan.c, plan.cType);
        const Matrix d = ResultPart(plan, tile, plan.d.address, plan.dType);
        const Matrix product = hasProduct ? handOver_.Next(tile) : Matrix{nullptr, 0, kAbsent};
        const Range rows = EvenSlice(tile.M(), VectorIndex(), kVectorsPerCube);
        if (hasProduct) handOver_.BeginDrain();
        for (TileWalk walk = TileIo::Bands(rows, tile.N()); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io_.ReadOrZero(sum_, c, band);
            if (hasProduct) {
                io_.Read(product_, product, band);
                AscendC::Add(sum_, sum_, product_, band.Count());
            }
            if (plan.multiplier != 0) AscendC::Muls(sum_, sum_, scale, band.Count());
            io_.Write(d, sum_, band);
        }
        if (hasProduct) handOver_.EndDrain();
    }

private:
    HandOver handOver_;
    Io& io_;
    Floats sum_;
    Floats product_;
};

}  // namespace mindspeed_ops
