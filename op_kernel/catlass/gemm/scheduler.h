// Deals the tiles of a GEMM, or of a group of them, out to the blocks. A block's three cores all walk the same tiles.
#pragma once

#include "../../common/id_list.h"
#include "../multiplier.h"
#include "plan.h"

namespace mindspeed_ops {

// With k = 0 the product is zero.
struct GemmTile {
    Term term;
    // Where it starts in c and d, with the groups of those laid one under another.
    int64_t row;
    int64_t col;
    uint32_t m;
    uint32_t n;
};

// Calls worker.Visit(tile) for each of this block's tiles. `groups` may hold anything.
template <typename Worker>
class GemmScheduler {
public:
    __aicore__ inline GemmScheduler(const GemmPlan& plan, Worker& worker)
        : plan_(plan), worker_(worker), blocks_(AscendC::GetBlockNum()), turn_(BlockIndex()) {}

    __aicore__ inline void Run() {
        if (plan_.grouping == Grouping::kNone) return Deal({A(0), B(0), plan_.k}, {0, plan_.m});
        if (plan_.grouping == Grouping::kRowIndices) return DealIndexed();
        int64_t done = 0;
        for (int64_t group = 0; group < plan_.groupCount; ++group) {
            const int64_t room = plan_.grouping == Grouping::kDepthCounts ? plan_.k : plan_.m;
            const int64_t size = Least(Greatest<int64_t>(Entry(group), 0), room - done);
            const int64_t top = group * plan_.m;
            if (plan_.grouping == Grouping::kRowLimits) {
                Deal({A(group), B(group), plan_.k}, {top, top + size});
                continue;
            }
            if (plan_.grouping == Grouping::kRowCounts) {
                Deal({A(0).From(done, 0), B(group), plan_.k}, {done, done + size});
            } else {
                Deal({A(0).From(0, done), B(0).From(done, 0), size}, {top, top + plan_.m});
            }
            done += size;
        }
        if (plan_.grouping == Grouping::kRowCounts) Deal({A(0), B(0), 0}, {done, plan_.m});
    }

private:
    // Tiles go down a band of this many before they go across, so the blocks' operands are shared in the L2 cache.
    static constexpr int64_t kBandTiles = 16;

    __aicore__ inline static Factor Of(const GemmOperand& operand, int64_t group) {
        return {At(operand.address) + 2 * group * operand.groupStride, operand.pitch, operand.transposed};
    }

    __aicore__ inline Factor A(int64_t group) const { return Of(plan_.a, group); }
    __aicore__ inline Factor B(int64_t group) const { return Of(plan_.b, group); }
    __aicore__ inline int64_t Entry(int64_t index) const {
        return IdList{At(plan_.groups), plan_.indexBytes}.At(index);
    }
    __aicore__ inline int64_t TilesAcross() const { return (plan_.n + kGemmTileCols - 1) / kGemmTileCols; }

    // term.a starts at the first of the rows.
    __aicore__ inline void Visit(const Term& term, const Range& rows, int64_t across) {
        const int64_t col = across * kGemmTileCols;
        worker_.Visit({{term.a, term.b.From(0, col), term.k},
                       rows.begin,
                       col,
                       static_cast<uint32_t>(rows.Size()),
                       static_cast<uint32_t>(Least<int64_t>(kGemmTileCols, plan_.n - col))});
    }

    // The turns go on from one group to the next. A group's rows are shared evenly, so its tiles take equally long.
    __aicore__ inline void Deal(const Term& term, const Range& rows) {
        if (rows.Empty()) return;
        const int64_t fractals = (rows.Size() + kPitchMultiple - 1) / kPitchMultiple;
        const int64_t down = (rows.Size() + kGemmTileRows - 1) / kGemmTileRows;
        const int64_t across = TilesAcross();
        for (; turn_ < down * across; turn_ += blocks_) {
            const int64_t bandTop = turn_ / (kBandTiles * across) * kBandTiles;
            const int64_t height = Least(int64_t{kBandTiles}, down - bandTop);
            const int64_t inBand = turn_ - bandTop * across;
            const Range own = EvenSlice(fractals, bandTop + inBand % height, down);
            const int64_t top = own.begin * kPitchMultiple;
            Visit({term.a.From(top, 0), term.b, term.k},
                  {rows.begin + top, Least(rows.begin + own.end * kPitchMultiple, rows.end)}, inBand / height);
        }
        turn_ -= down * across;
    }

    // A block reads only the indices of its own tiles: one core would take longer over them all than the products do.
    __aicore__ inline void DealIndexed() {
        const int64_t across = TilesAcross();
        for (; turn_ / across * kGemmTileRows < plan_.m; turn_ += blocks_) {
            int64_t row = turn_ / across * kGemmTileRows;
            const int64_t end = Least<int64_t>(row + kGemmTileRows, plan_.m);
            while (row < end) {
                const int64_t group = Entry(row);
                const bool known = group >= 0 && group < plan_.groupCount;
                // A group's rows lie together.
                int64_t next = known && Entry(end - 1) == group ? end : row + 1;
                while (next < end && Entry(next) == group) ++next;
                Visit({A(0).From(row, 0), B(known ? group : 0), known ? plan_.k : 0}, {row, next}, turn_ % across);
                row = next;
            }
        }
    }

    const GemmPlan& plan_;
    Worker& worker_;
    int64_t blocks_;
    // This block's next tile, counted from the first of the current group.
    int64_t turn_;
};

}  // namespace mindspeed_ops
