// Assigns the tiles of a GEMM, or of a group of them, to the blocks. A block's three cores all walk the same tiles.
#pragma once

#include "../../common/id_list.h"
#include "../common/block_multiplier.h"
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
    __aicore__ __inline__ GemmScheduler(const GemmPlan& plan, Worker& worker)
        : plan_(plan), worker_(worker), blocks_(AscendC::GetBlockNum()), turn_(BlockIndex()) {}

    __aicore__ __inline__ void Run() {
        if (plan_.grouping == Grouping::kRowIndices) return AssignIndexed();
        if (plan_.shallow) {
            // A first pass, with nothing to assign, counts the work.
            AssignGroups();
            share_ = EvenSlice(assigned_, BlockIndex(), blocks_);
            assigned_ = 0;
        }
        const int64_t done = AssignGroups();
        if (plan_.grouping == Grouping::kRowCounts) Assign({A(0), B(0), 0}, {done, plan_.m});
    }

private:
    // Tiles go down a band of this many before they go across, so the blocks' operands are shared in the L2 cache.
    static constexpr int64_t kBandTiles = 16;
    static constexpr int64_t kTileFractals = kGemmTileRows / kPitchMultiple;

    // Returns the sum of the counts.
    __aicore__ __inline__ int64_t AssignGroups() {
        if (plan_.grouping == Grouping::kNone) Assign({A(0), B(0), plan_.k}, {0, plan_.m});
        int64_t done = 0;
        for (int64_t group = 0; group < plan_.groupCount; ++group) {
            const int64_t room = plan_.grouping == Grouping::kDepthCounts ? plan_.k : plan_.m;
            const int64_t size = Least(Greatest<int64_t>(Entry(group), 0), room - done);
            const int64_t top = group * plan_.m;
            if (plan_.grouping == Grouping::kRowLimits) {
                Assign({A(group), B(group), plan_.k}, {top, top + size});
                continue;
            }
            if (plan_.grouping == Grouping::kRowCounts) {
                Assign({A(0).From(done, 0), B(group), plan_.k}, {done, done + size});
            } else {
                Assign({A(0).From(0, done), B(0).From(done, 0), size}, {top, top + plan_.m});
            }
            done += size;
        }
        return done;
    }

    __aicore__ __inline__ static Factor Of(const GemmOperand& operand, int64_t group) {
        return {At(operand.address) + 2 * group * operand.groupStride, operand.pitch, operand.transposed};
    }

    __aicore__ __inline__ Factor A(int64_t group) const { return Of(plan_.a, group); }
    __aicore__ __inline__ Factor B(int64_t group) const { return Of(plan_.b, group); }
    __aicore__ __inline__ int64_t Entry(int64_t index) const {
        return IdList{At(plan_.groups), plan_.indexBytes}.At(index);
    }
    __aicore__ __inline__ int64_t TilesAcross() const { return (plan_.n + kGemmTileCols - 1) / kGemmTileCols; }

    // term.a starts at the first of the rows.
    __aicore__ __inline__ void Visit(const Term& term, const Range& rows, int64_t across) {
        const int64_t col = across * kGemmTileCols;
        worker_.Visit({{term.a, term.b.From(0, col), term.k},
                       rows.begin,
                       col,
                       static_cast<uint32_t>(rows.Size()),
                       static_cast<uint32_t>(Least<int64_t>(kGemmTileCols, plan_.n - col))});
    }

    // Tile `index` of the `count` that share some fractals of the rows evenly, and so take equally long.
    __aicore__ __inline__ void VisitPart(const Term& term, const Range& rows, const Range& fractals, int64_t index,
                                         int64_t count, int64_t across) {
        const Range own = EvenSlice(fractals.Size(), index, count);
        const int64_t top = (fractals.begin + own.begin) * kPitchMultiple;
        const int64_t bottom = Least((fractals.begin + own.end) * kPitchMultiple, rows.Size());
        Visit({term.a.From(top, 0), term.b, term.k}, {rows.begin + top, rows.begin + bottom}, across);
    }

    __aicore__ __inline__ void Assign(const Term& term, const Range& rows) {
        if (rows.Empty()) return;
        const int64_t fractals = (rows.Size() + kPitchMultiple - 1) / kPitchMultiple;
        plan_.shallow&& term.k > 0 ? AssignColumns(term, rows, fractals) : AssignInTurn(term, rows, fractals);
    }

    // The turns go on from one group to the next.
    __aicore__ __inline__ void AssignInTurn(const Term& term, const Range& rows, int64_t fractals) {
        const int64_t down = (fractals + kTileFractals - 1) / kTileFractals;
        const int64_t across = TilesAcross();
        for (; turn_ < down * across; turn_ += blocks_) {
            const int64_t bandTop = turn_ / (kBandTiles * across) * kBandTiles;
            const int64_t height = Least(int64_t{kBandTiles}, down - bandTop);
            const int64_t inBand = turn_ - bandTop * across;
            VisitPart(term, rows, {0, fractals}, bandTop + inBand % height, down, inBand / height);
        }
        turn_ -= down * across;
    }

    __aicore__ __inline__ void AssignColumns(const Term& term, const Range& rows, int64_t fractals) {
        const Range own = Range{share_.begin - assigned_, share_.end - assigned_}.Within({0, fractals * TilesAcross()});
        for (int64_t across = own.begin / fractals; !own.Empty() && across * fractals < own.end; ++across) {
            const Range part = Range{own.begin - across * fractals, own.end - across * fractals}.Within({0, fractals});
            const int64_t down = (part.Size() + kTileFractals - 1) / kTileFractals;
            for (int64_t index = 0; index < down; ++index) VisitPart(term, rows, part, index, down, across);
        }
        assigned_ += fractals * TilesAcross();
    }

    // A block reads only the indices of its own tiles: one core would take longer over them all than the products do.
    __aicore__ __inline__ void AssignIndexed() {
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
    // When shallow, the work is counted in fractals of rows, down each column: this block's, and that so far.
    Range share_{};
    int64_t assigned_ = 0;
};

}  // namespace mindspeed_ops
