// Assigns the tiles of a GEMM, or of a group of them, to the blocks. A block's three cores all walk the same tiles.
//
// Deep products are taken in waves, a tile for each block, so that the blocks share their factors in the L2 cache.
// Shallow ones are cut into strips of tiles with one factor in common, and a block takes a stretch of those.
// A tile has all of its k, so how the result is cut changes no bit of it.
#pragma once

#include "products.h"

namespace mindspeed_ops {

// Rows or columns, in `count` parts that are as even as whole grains allow, and so take equally long.
struct Partition {
    Range whole;
    int64_t grain;
    int64_t count;

    __aicore__ __inline__ int64_t Grains() const { return CeilDiv(whole.Size(), grain); }

    __aicore__ __inline__ Range Span(const Range& grains) const {
        return whole.Within({whole.begin + grains.begin * grain, whole.begin + grains.end * grain});
    }

    __aicore__ __inline__ Range Part(int64_t index) const { return Span(EvenSlice(Grains(), index, count)); }
};

class GemmScheduler {
public:
    __aicore__ __inline__ explicit GemmScheduler(const GemmPlan& plan)
        : plan_(plan), blocks_(AscendC::GetBlockNum()), turn_(BlockIndex()) {
        if (plan.grouping == Grouping::kRowIndices) return;
        while (NextProduct()) {
        }
        total_ = before_ + work_;
        share_ = EvenSlice(total_, BlockIndex(), blocks_);
        products_ = {};
        before_ = work_ = 0;
    }

    // This block's next tile, if it has one.
    __aicore__ __inline__ bool Next(GemmTile& tile) {
        if (plan_.grouping == Grouping::kRowIndices) return NextIndexed(tile);
        while (!(plan_.shallow ? NextOfStrip(tile) : NextOfWave(tile))) {
            if (!NextProduct()) return false;
        }
        return true;
    }

    // This is the product of the last tile.
    __aicore__ __inline__ const GemmTile& Product() const { return product_; }

private:
    // A wave goes down a band of this many tiles before it goes across.
    static constexpr int64_t kBandTiles = 16;
    // A copy pays for whole sectors, so tiles that are split along contiguous elements keep to those.
    static constexpr int64_t kSectorElements = kSectorBytes / 2;
    // Writing a tile takes about as long as this much more of k.
    static constexpr int64_t kResultDepth = 64;

    __aicore__ __inline__ int64_t RowGrain() const { return plan_.a.transposed ? kSectorElements : kPitchMultiple; }

    // So much is loaded for each step of k, when the tiles' narrow side runs along the first of these.
    __aicore__ __inline__ static int64_t Loaded(int64_t first, int64_t second) {
        return first * CeilDiv(second, kGemmWideSide) + second * CeilDiv(first, kGemmNarrowSide);
    }

    __aicore__ __inline__ bool NextProduct() {
        if (!products_.Next(plan_, product_)) return false;
        const int64_t m = product_.rows.Size(), n = product_.cols.Size();
        // A long strip loads least. But a block that has a group to itself would read most of it in its first strip,
        // and HBM would be idle during the others.
        walksDown_ = (m >= n) != plan_.prefetches;
        // The shared factor is the wide one if L1 holds all of that.
        const bool tall =
            plan_.shallow ? walksDown_ != (product_.depth.Size() <= 2 * kGemmDepth) : Loaded(m, n) > Loaded(n, m);
        down_ = {product_.rows, RowGrain(), CeilDiv(m, tall ? kGemmWideSide : kGemmNarrowSide)};
        across_ = {product_.cols, kSectorElements, CeilDiv(n, tall ? kGemmNarrowSide : kGemmWideSide)};
        tileSide_ = walksDown_ == tall ? kGemmWideSide : kGemmNarrowSide;
        before_ += work_;
        work_ = down_.count * across_.count;
        if (plan_.shallow && work_ > 0) {
            const Partition &strips = walksDown_ ? across_ : down_, &length = walksDown_ ? down_ : across_;
            grainWork_ = CeilDiv(strips.whole.Size(), strips.count * kPitchMultiple) * length.grain / kPitchMultiple *
                         CeilDiv(product_.depth.Size() + kResultDepth, kPitchMultiple);
            work_ = strips.count * length.Grains() * grainWork_;
        }
        return true;
    }

    // The turns go on from one product to the next. Where the last wave would leave blocks idle, its tiles are cut.
    __aicore__ __inline__ bool NextOfWave(GemmTile& tile) {
        const int64_t rest = total_ % blocks_, inFullWaves = total_ - rest;
        const int64_t parts = turn_ < inFullWaves || rest == 0 ? 1 : Least<int64_t>(blocks_ / rest, kGemmMostParts);
        const int64_t index = inFullWaves + (turn_ - inFullWaves) / parts - before_;
        if (index >= work_) return false;
        const int64_t bandTop = index / (kBandTiles * across_.count) * kBandTiles;
        const int64_t height = Least(int64_t{kBandTiles}, down_.count - bandTop);
        const int64_t inBand = index - bandTop * across_.count;
        tile = product_;
        tile.rows = down_.Part(bandTop + inBand % height);
        tile.cols = across_.Part(inBand / height);
        if (parts > 1) {
            const bool byRows = tile.M() > tile.N();
            Range& side = byRows ? tile.rows : tile.cols;
            side = Partition{side, byRows ? RowGrain() : kSectorElements, parts}.Part((turn_ - inFullWaves) % parts);
        }
        turn_ += blocks_;
        // An empty part is in the last wave, so nothing follows it.
        return !tile.rows.Empty() && !tile.cols.Empty();
    }

    // A grain of a strip belongs to the block in whose share its work begins.
    __aicore__ __inline__ bool NextOfStrip(GemmTile& tile) {
        const Range own = Range{share_.begin - before_, share_.end - before_}.Within({0, work_});
        if (own.Empty()) return false;
        const int64_t first = CeilDiv(own.begin, grainWork_), end = CeilDiv(own.end, grainWork_);
        if (first == end) return false;
        const Partition &strips = walksDown_ ? across_ : down_, &length = walksDown_ ? down_ : across_;
        const int64_t strip = first / length.Grains(), start = first % length.Grains();
        const int64_t left = Least(end - first, length.Grains() - start);
        const int64_t grains = CeilDiv(left, CeilDiv(left * length.grain, tileSide_));
        tile = product_;
        (walksDown_ ? tile.cols : tile.rows) = strips.Part(strip);
        (walksDown_ ? tile.rows : tile.cols) = length.Span({start, start + grains});
        share_.begin = before_ + (first + grains) * grainWork_;
        return true;
    }

    // A block reads only the indices of its own tiles: one core would take longer over them all than the products do.
    __aicore__ __inline__ bool NextIndexed(GemmTile& tile) {
        Range& rows = product_.rows;
        if (rows.Empty()) {
            const Partition across{{0, plan_.n}, kSectorElements, CeilDiv(plan_.n, kGemmWideSide)};
            const int64_t top = turn_ / across.count * kGemmNarrowSide;
            if (top >= plan_.m) return false;
            rows = {top, Least<int64_t>(top + kGemmNarrowSide, plan_.m)};
            product_.cols = across.Part(turn_ % across.count);
            turn_ += blocks_;
        }
        const int64_t group = GroupEntry(plan_, rows.begin);
        const bool known = group >= 0 && group < plan_.groupCount;
        // A group's rows lie together.
        int64_t next = known && GroupEntry(plan_, rows.end - 1) == group ? rows.end : rows.begin + 1;
        while (next < rows.end && GroupEntry(plan_, next) == group) ++next;
        tile = {{rows.begin, next}, product_.cols, {0, known ? plan_.k : 0}, 0, known ? group : 0, 0};
        rows.begin = next;
        return true;
    }

    const GemmPlan& plan_;
    int64_t blocks_;
    GemmProducts products_;
    GemmTile product_{};
    Partition down_{};
    Partition across_{};
    // The work of all products, of those before the current one, and of that one. Waves count it in tiles, and strips
    // in the cube's cycles.
    int64_t total_ = 0;
    int64_t before_ = 0;
    int64_t work_ = 0;
    // This is the block's next place in the waves.
    int64_t turn_;
    // For strips: what is left of this block's work, their direction, a tile's length along one, and a grain's work.
    Range share_{};
    bool walksDown_ = false;
    int64_t tileSide_ = 0;
    int64_t grainWork_ = 0;
};

}  // namespace mindspeed_ops
