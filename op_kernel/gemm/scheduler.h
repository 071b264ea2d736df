// Assigns the tiles of a GEMM, or of a group of them, to the blocks. A block's three cores all walk the same tiles.
//
// In waves, each block takes a tile in turn, so that the blocks share their factors in the L2 cache. Otherwise the
// products are cut into strips of tiles with one factor in common, and a block takes one stretch of all those.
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

// A tile, and what it has in common with the tiles before it.
struct GemmTask {
    const GemmPlan* plan;
    GemmTile tile;
    int64_t group;
    // These tell whether the tile is the first to read its part of a, and of b.
    bool opensA;
    bool opensB;
    // The rows, or the columns, of the tile's strip, and whether it is the block's first tile there.
    Range strip;
    bool opensStrip;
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
    __aicore__ __inline__ bool Next(GemmTask& task) {
        task = {&plan_, {}, 0, false, false, {}, false};
        if (plan_.grouping == Grouping::kRowIndices) return NextIndexed(task.tile);
        while (!(plan_.sweep == Sweep::kWaves ? NextOfWave(task) : NextOfStrip(task))) {
            if (!NextProduct()) return false;
        }
        task.group = products_.Group();
        return true;
    }

    __aicore__ __inline__ bool Next(GemmTile& tile) {
        GemmTask task;
        const bool found = Next(task);
        tile = task.tile;
        return found;
    }

private:
    // A wave goes down a band of this many tiles before it goes across.
    static constexpr int64_t kBandTiles = 16;
    // A copy pays for whole sectors, so tiles that are split along contiguous elements keep to those.
    static constexpr int64_t kSectorElements = kSectorBytes / 2;
    // Writing a tile takes about as long as this much more of k.
    static constexpr int64_t kResultDepth = 128;

    __aicore__ __inline__ int64_t RowGrain() const { return plan_.a.transposed ? kSectorElements : kPitchMultiple; }

    struct Shape {
        int64_t rows;
        int64_t cols;

        // So many elements are loaded for each step of k.
        __aicore__ __inline__ int64_t Loaded(int64_t m, int64_t n) const {
            return m * CeilDiv(n, cols) + n * CeilDiv(m, rows);
        }
    };

    __aicore__ __inline__ static Shape Oblong(bool tall) {
        return tall ? Shape{kGemmWideSide, kGemmNarrowSide} : Shape{kGemmNarrowSide, kGemmWideSide};
    }

    __aicore__ __inline__ Shape LeastLoading(int64_t m, int64_t n) const {
        const Shape oblong = Oblong(Oblong(false).Loaded(m, n) > Oblong(true).Loaded(m, n));
        const Shape squarer{kGemmSquarerRows, kGemmSquarerCols};
        // Squarer tiles are smaller, and so end more often. They must save more than a few loads.
        return plan_.hasSquarerTiles && 13 * squarer.Loaded(m, n) < 12 * oblong.Loaded(m, n) ? squarer : oblong;
    }

    // Such a strip may be several tiles high, so that a group's matrix comes from HBM once for them all.
    __aicore__ __inline__ bool HasThickStrips() const {
        return plan_.sweep == Sweep::kAcross && plan_.grouping == Grouping::kRowCounts;
    }

    __aicore__ __inline__ bool NextProduct() {
        if (!products_.Next(plan_, product_)) return false;
        const int64_t m = product_.rows.Size(), n = product_.cols.Size();
        // A long strip loads least. But a block that has a group to itself would read most of it in its first strip,
        // and HBM would be idle during the others.
        walksDown_ = plan_.sweep == Sweep::kStrips ? (m >= n) != plan_.prefetches : plan_.sweep == Sweep::kDown;
        // The shared factor is the wide one if L1 holds all of that, or if its rows are gathered one by one.
        const bool sharesWide = product_.depth.Size() <= 2 * kGemmDepth || plan_.gather.rows != 0;
        const int64_t thickStrips = CeilDiv(m, kGemmStripRows);
        shape_ = HasThickStrips()               ? LeastLoading(CeilDiv(m, Greatest<int64_t>(thickStrips, 1)), n)
                 : plan_.sweep == Sweep::kWaves ? LeastLoading(m, n)
                                                : Oblong(walksDown_ != sharesWide);
        down_ = {product_.rows, RowGrain(), HasThickStrips() ? thickStrips : CeilDiv(m, shape_.rows)};
        across_ = {product_.cols, kSectorElements, CeilDiv(n, shape_.cols)};
        before_ += work_;
        work_ = down_.count * across_.count;
        strip_ = -1;
        if (plan_.sweep != Sweep::kWaves && work_ > 0) {
            grainWork_ = GrainWork();
            work_ = Strips().count * Length().Grains() * grainWork_;
        }
        return true;
    }

    __aicore__ __inline__ const Partition& Strips() const { return walksDown_ ? across_ : down_; }
    __aicore__ __inline__ const Partition& Length() const { return walksDown_ ? down_ : across_; }

    // The cycles of a strip's products, or of its loads into L1 if those take longer, for each grain of its length.
    __aicore__ __inline__ int64_t GrainWork() const {
        const int64_t thickness = CeilDiv(Strips().whole.Size(), Strips().count), length = Length().whole.Size();
        const int64_t multiplied = CeilDiv(thickness, kPitchMultiple) * CeilDiv(length, kPitchMultiple);
        // A group's matrix comes from HBM, and so counts for half as much again.
        const int64_t loaded = HasThickStrips() ? shape_.Loaded(thickness, length) + length / 2 : thickness + length;
        // Eight loads of 16 elements take about three cycles.
        return CeilDiv(Greatest(multiplied, loaded * 3 / 8), Length().Grains()) *
               CeilDiv(product_.depth.Size() + kResultDepth, kPitchMultiple);
    }

    // The turns go on from one product to the next. Where the last wave would leave blocks idle, its tiles are cut.
    __aicore__ __inline__ bool NextOfWave(GemmTask& task) {
        GemmTile& tile = task.tile;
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
        task.opensA = tile.cols.begin == product_.cols.begin;
        task.opensB = tile.rows.begin == product_.rows.begin;
        turn_ += blocks_;
        // An empty part is in the last wave, so nothing follows it.
        return !tile.rows.Empty() && !tile.cols.Empty();
    }

    // A grain of a strip belongs to the block in whose share its work begins.
    __aicore__ __inline__ bool NextOfStrip(GemmTask& task) {
        const Range own = Range{share_.begin - before_, share_.end - before_}.Within({0, work_});
        if (own.Empty()) return false;
        const int64_t first = CeilDiv(own.begin, grainWork_), end = CeilDiv(own.end, grainWork_);
        if (first == end) return false;
        const Partition& length = Length();
        const int64_t strip = first / length.Grains(), start = first % length.Grains();
        const int64_t left = Least(end - first, length.Grains() - start);
        const int64_t grains = CeilDiv(left, CeilDiv(left * length.grain, walksDown_ ? shape_.rows : shape_.cols));
        if (strip != strip_) {
            isFirstStrip_ = strip_ < 0;
            strip_ = strip;
            stripStart_ = start;
        }
        task.strip = Strips().Part(strip);
        task.opensStrip = start == stripStart_ && layer_ == 0;
        // Between two thick strips, the cache may have lost the group's matrix.
        (walksDown_ ? task.opensA : task.opensB) = layer_ == 0 && (isFirstStrip_ || HasThickStrips());
        (walksDown_ ? task.opensB : task.opensA) = start == stripStart_;

        const Partition layers{task.strip, Strips().grain, walksDown_ ? 1 : CeilDiv(task.strip.Size(), shape_.rows)};
        GemmTile& tile = task.tile = product_;
        (walksDown_ ? tile.cols : tile.rows) = layers.Part(layer_);
        (walksDown_ ? tile.rows : tile.cols) = length.Span({start, start + grains});
        if (++layer_ < layers.count) return true;
        layer_ = 0;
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
    Shape shape_{};
    Partition down_{};
    Partition across_{};
    // The work of all products, of those before the current one, and of that one. Waves count it in tiles, and strips
    // in the cube's cycles.
    int64_t total_ = 0;
    int64_t before_ = 0;
    int64_t work_ = 0;
    // This is the block's next place in the waves.
    int64_t turn_;
    // For strips: what is left of this block's work, their direction, and a grain's work.
    Range share_{};
    bool walksDown_ = false;
    int64_t grainWork_ = 0;
    // The block's current strip, the grain at which it entered that, and the next tile down a thick one.
    int64_t strip_ = -1;
    int64_t stripStart_ = 0;
    int64_t layer_ = 0;
    // This tells whether the block has had no other strip of this product.
    bool isFirstStrip_ = false;
};

// A launch's two GEMMs take turns by group, so that a factor which both read comes from HBM once.
class LaunchScheduler {
public:
    __aicore__ __inline__ explicit LaunchScheduler(const GemmLaunch& launch)
        : schedulers_{GemmScheduler(launch.plans[0]), GemmScheduler(launch.plans[1])} {}

    __aicore__ __inline__ bool Next(GemmTask& task) {
        for (uint32_t i = 0; i < 2; ++i) {
            if (isTaken_[i]) isThere_[i] = schedulers_[i].Next(next_[i]);
            isTaken_[i] = false;
        }
        const uint32_t chosen = !isThere_[0] || (isThere_[1] && next_[1].group < next_[0].group);
        task = next_[chosen];
        return isTaken_[chosen] = isThere_[chosen];
    }

private:
    GemmScheduler schedulers_[2];
    GemmTask next_[2] = {};
    bool isThere_[2] = {};
    bool isTaken_[2] = {true, true};
};

}  // namespace mindspeed_ops
