// How a GEMM's factors reach the cube: the cube's side, and that of the vector cores, which may work ahead of it.
//
// Each expert's matrix is used by only a few tiles, so much of what the cube loads would come from HBM, in bursts that
// its L1 is too small to even out. The vector cores prefetch it into the L2 cache. They also gather a strip's tokens
// into a ring that is small enough to stay there, so that the sorted tokens never go through HBM.
#pragma once

#include "../common/cube/block_multiplier.h"
#include "../common/cube/workspace.h"
#include "../common/vector/ping_pong.h"
#include "scheduler.h"

namespace mindspeed_ops {

// The vector cores raise the first for each piece that they have fetched, and the cube the second once it has loaded
// it.
constexpr uint16_t kFetchedFlag = 2;
constexpr uint16_t kLoadedFlag = 3;

__aicore__ __inline__ bool IsFed(const GemmPlan& plan) {
    return plan.prefetches || plan.gather.rows != 0;
}

// Part of a factor, as it is stored.
struct StoredPart {
    Range rows;
    Range cols;
};

__aicore__ __inline__ StoredPart Stored(const GemmOperand& factor, const Range& down, const Range& across) {
    return factor.transposed ? StoredPart{across, down} : StoredPart{down, across};
}

__aicore__ __inline__ Matrix GroupOf(const GemmOperand& factor, int64_t group) {
    return {At(factor.address) + 2 * group * factor.groupStride, factor.pitch, kFloat16};
}

// Where a piece of the gathered factor lies.
struct GatheredPiece {
    Matrix matrix;
    // The sorted rows that it holds, and its columns.
    StoredPart part;
    // This tells whether it has yet to be gathered.
    bool isNew;
    // The cube must have loaded this many pieces before it is.
    int64_t freeAfter;
};

// Counts the pieces, and places those of gathered factors. All three cores take each fed piece through one of these.
class GatherRing {
public:
    __aicore__ __inline__ explicit GatherRing(const GemmLaunch& launch) : plans_(launch.plans) {}

    __aicore__ __inline__ int64_t Pieces() const { return pieces_; }

    __aicore__ __inline__ GatheredPiece Next(const GemmTask& task, const Range& depth) {
        const GemmPlan& plan = *task.plan;
        const GemmTile& tile = task.tile;
        ++pieces_;
        if (plan.gather.rows == 0) return {{nullptr, 0, kAbsent}, {}, false, 0};
        State& state = states_[task.plan - plans_];
        const bool ofA = plan.sweep == Sweep::kAcross, byRows = plan.grouping == Grouping::kRowCounts;
        const int64_t pitch = byRows ? plan.k : kGemmWideSide;
        // The tokens of a group that overflows a slot are gathered again for each tile, a piece to a slot.
        const bool fits = byRows || 2 * pitch * tile.depth.Size() <= plan.gather.ring.slotBytes;
        if (!fits || (task.opensStrip && depth.begin == tile.depth.begin)) {
            state.slot = (state.slot + 1) % plan.gather.ring.slots;
            state.freeAfter = state.lastRead[state.slot];
        }
        state.lastRead[state.slot] = pieces_;

        const Range side = ofA ? tile.rows : tile.cols;
        const int64_t alongSide = side.begin - task.strip.begin, alongDepth = fits ? depth.begin - tile.depth.begin : 0;
        const Matrix slot = SlotOf(plan.gather.ring, state.slot, pitch, kFloat16);
        const bool isNew = !fits || (ofA ? task.opensA : task.opensB);
        if (!byRows) return {slot.From(alongDepth, alongSide), {depth, side}, isNew, state.freeAfter};
        // Strips of rows all have the same pieces, so one slot is enough: a piece follows the last tile of the old
        // strip.
        const int64_t later = CeilDiv(tile.depth.end - depth.end, kGemmPieceDepth);
        return {slot.From(alongSide, alongDepth), {side, depth}, isNew, state.freeAfter - later};
    }

private:
    struct State {
        uint32_t slot;
        int64_t freeAfter;
        int64_t lastRead[kGatherSlots];
    };

    const GemmPlan* plans_;
    State states_[2] = {};
    int64_t pieces_ = 0;
};

__aicore__ __inline__ Range PieceFrom(int64_t front, const GemmTile& tile) {
    return tile.depth.Within({front, front + kGemmPieceDepth});
}

class FedMultiplier {
public:
    __aicore__ __inline__ FedMultiplier(AscendC::TPipe& pipe, const GemmLaunch& launch)
        : cube_(
              pipe, launch.plans[0].operandType,
              launch.plans[0].hasSquarerTiles || launch.plans[1].hasSquarerTiles ? kGemmSquarerRows : kGemmNarrowSide),
          ring_(launch) {}

    // The tile has some depth. Its end is held back until kGemmStages - 1 more steps have come, or Close.
    __aicore__ __inline__ void Multiply(const GemmTask& task, const Destination& result) {
        const GemmPlan& plan = *task.plan;
        const GemmTile& tile = task.tile;
        for (int64_t i = 0; i < plan.terms; ++i) {
            for (int64_t front = tile.depth.begin; front < tile.depth.end; front += kGemmPieceDepth) {
                const Range depth = PieceFrom(front, tile);
                Term term{FactorOf(plan.a, tile.aGroup + i).From(tile.rows.begin, front),
                          FactorOf(plan.b, tile.bGroup + i).From(front, tile.cols.begin), depth.Size()};
                if (IsFed(plan)) Await(task, depth, term);
                const TermPlace place{i == 0 && front == tile.depth.begin,
                                      i == plan.terms - 1 && depth.end == tile.depth.end};
                const int64_t head = place.last && plan.grouping == Grouping::kDepthCounts ? HeadOf(term.k) : 0;
                for (int64_t done = 0, end = head > 0 ? head : term.k; done < term.k; done = end, end = term.k) {
                    cube_.AddTerm(result, tile.M(), tile.N(), {term.a.From(0, done), term.b.From(done, 0), end - done},
                                  {place.first && done == 0, place.last && end == term.k});
                }
                if (IsFed(plan)) CrossCoreFlag{kLoadedFlag}.SetAfterReads();
            }
        }
    }

    __aicore__ __inline__ void Close() { cube_.Close(); }

private:
    __aicore__ __inline__ static Factor FactorOf(const GemmOperand& operand, int64_t group) {
        return {GroupOf(operand, group).data, operand.pitch, operand.transposed};
    }

    // A tile leaves L0C during its last slice of k, and a short one would hide little of that. So this much of a ragged
    // piece goes first, and whole slices remain.
    __aicore__ __inline__ static int64_t HeadOf(int64_t k) {
        constexpr int64_t kSlice = 64;
        const int64_t padded = CeilDiv(k, kFractalSide) * kFractalSide;
        if (padded % kSlice == 0 || padded < 2 * kSlice) return 0;
        return padded - Greatest(kSlice, CeilDiv(padded - kGemmDepth, kSlice) * kSlice);
    }

    __aicore__ __inline__ void Await(const GemmTask& task, const Range& depth, Term& term) {
        const GatheredPiece piece = ring_.Next(task, depth);
        Factor& shared = task.plan->sweep == Sweep::kAcross ? term.a : term.b;
        if (piece.matrix.Present()) shared = {piece.matrix.data, piece.matrix.width, shared.transposed};
        if (piece.isNew) cube_.Forget();
        CrossCoreFlag{kFetchedFlag}.Wait();
    }

    BlockMultiplier<kGemmNarrowSide, kGemmWideSide, kGemmDepth, kGemmStages> cube_;
    GatherRing ring_;
};

// Each vector core takes half the stored rows of a piece.
class Feeder {
public:
    // It allocates two buffers of `elements`.
    __aicore__ __inline__ Feeder(AscendC::TPipe& pipe, const GemmLaunch& launch, uint32_t elements)
        : ring_(launch),
          buffers_(pipe, 2 * elements),
          elements_(elements),
          lead_((launch.plans[0].gather.rows | launch.plans[1].gather.rows) != 0 ? 5 : 3) {}

    // It stays within this many pieces of the cube: further ahead, it would take HBM from what the cube needs now. A
    // gather takes longer than a prefetch, and so starts sooner.
    __aicore__ __inline__ int64_t Lead() const { return lead_; }

    // Call this for each piece of each of the block's tiles, in order.
    __aicore__ __inline__ void Fetch(const GemmTask& task, const Range& depth) {
        const GemmPlan& plan = *task.plan;
        if (!IsFed(plan)) return;
        const GatheredPiece piece = ring_.Next(task, depth);
        AwaitLoaded(Greatest(ring_.Pieces() - lead_, piece.isNew ? piece.freeAfter : 0));
        const bool gathersA = piece.matrix.Present() && plan.sweep == Sweep::kAcross;
        const bool gathersB = piece.matrix.Present() && !gathersA;
        if (piece.isNew) Gather(plan.gather, GroupOf(gathersA ? plan.a : plan.b, 0), piece);
        CrossCoreFlag{kFetchedFlag}.SetAfterWrites();
        // The cube is already loading the first piece.
        if (!plan.prefetches || ring_.Pieces() == 1) return;
        const GemmTile& tile = task.tile;
        if (task.opensA && !gathersA) Prefetch(GroupOf(plan.a, tile.aGroup), Stored(plan.a, tile.rows, depth));
        if (task.opensB && !gathersB) Prefetch(GroupOf(plan.b, tile.bGroup), Stored(plan.b, depth, tile.cols));
    }

    // A flag that is left set would reach the next kernel.
    __aicore__ __inline__ void Close() { AwaitLoaded(ring_.Pieces()); }

private:
    __aicore__ __inline__ void AwaitLoaded(int64_t pieces) {
        for (; loaded_ < pieces; ++loaded_) CrossCoreFlag{kLoadedFlag}.Wait();
    }

    __aicore__ __inline__ TileWalk OwnBands(const StoredPart& part) const {
        const Range half = EvenSlice(part.rows.Size(), VectorIndex(), kVectorsPerCube);
        const uint32_t pitch = RoundUp(static_cast<uint32_t>(part.cols.Size()), kPitchMultiple);
        return TileWalk({elements_ / pitch, pitch, pitch, 1},
                        {part.rows.begin + half.begin, part.rows.begin + half.end}, part.cols);
    }

    __aicore__ __inline__ void Prefetch(const Matrix& factor, const StoredPart& part) {
        for (TileWalk walk = OwnBands(part); !walk.Done(); walk.Advance()) {
            factor.CopyIn(buffers_.Filling(), walk.Current());
            AscendC::PipeBarrier<PIPE_MTE2>();
        }
    }

    __aicore__ __inline__ void Gather(const GemmGather& gather, const Matrix& source, const GatheredPiece& piece) {
        const IdList rows{At(gather.rows), sizeof(int32_t)};
        for (TileWalk walk = OwnBands(piece.part); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            for (uint32_t i = 0; i < band.rows; ++i) {
                const int64_t row = Greatest<int64_t>(rows.Below(gather.sourceRows, band.row + i), 0);
                source.CopyIn(buffers_.Filling()[2 * i * band.pitch], band.WithRows({row, row + 1}));
            }
            piece.matrix.CopyOut(buffers_.Swap(),
                                 {band.row - piece.part.rows.begin, 0, band.rows, band.cols, band.pitch});
        }
    }

    GatherRing ring_;
    PingPong buffers_;
    const uint32_t elements_;
    const int64_t lead_;
    int64_t loaded_ = 0;
};

}  // namespace mindspeed_ops
