// The cube's side of the kernels that gather listed rows. For a step's rows R, whose first columns are its values V:
//
//   first    S = q R^T, and in attention's backward dP = dO V^T
//   then     the forward's P V; or dq += dS R, and for each slot its gradient dS^T q + P^T dO
//
// A query's q and dO stay in L1. All else streams through one ring of pieces.
#pragma once

#include "../../common/cube/tile_multiplier.h"
#include "steps.h"

namespace mindspeed_ops::dsa {

class GatherCube {
    static constexpr uint32_t kTile = 128;
    static constexpr uint32_t kPieceCols = 192;
    static constexpr uint32_t kRowPieces = kMaxLatentDim / kPieceCols;
    static constexpr uint32_t kPieces = 5;
    // A piece of P V holds both factors, this deep.
    static constexpr uint32_t kDepth = 64;

public:
    __aicore__ inline GatherCube(AscendC::TPipe& pipe, const GatherPlan& plan)
        : plan_(plan), l1_(pipe, L1::kElements), cube_(pipe, l1_, plan.type), resident_(pipe), ring_(pipe) {
        q_ = l1_.Allocate(plan.heads, plan.dim).As(plan.heads, plan.dim);
        if (plan.dout != 0) dout_ = l1_.Allocate(plan.heads, plan.valueDim).As(plan.heads, plan.valueDim);
        for (L1Buffer& piece : pieces_) piece = l1_.Allocate(kTile, kPieceCols);
    }

    __aicore__ inline void Run() {
        StepWalk ahead(plan_), behind(plan_);
        for (uint32_t turn = 0;; ++turn) {
            if (ahead.Next()) {
                Hold(ahead.Current().query);
                CrossCoreFlag{kRowsReady}.Wait();
                Score(ahead.Current());
                CrossCoreFlag{kScoresReady}.SetAfterWrites();
            }
            if (turn == 0) continue;
            if (!behind.Next()) break;
            CrossCoreFlag{kWeightsReady}.Wait();
            if (plan_.backward || plan_.valueDim > 0) SumRows(behind.Current());
            if (plan_.slotGradients != 0) WriteSlotGradients(behind.Current());
            CrossCoreFlag{kSumsReady}.SetAfterWrites();
        }
        if (held_ >= 0) resident_.EndDrain(0);
        resident_.Close();
        ring_.Close();
        cube_.Close();
    }

private:
    __aicore__ inline void Hold(int64_t query) {
        if (query == held_) return;
        if (held_ >= 0) resident_.EndDrain(0);
        held_ = query;
        resident_.BeginFill();
        l1_.Load(q_, HeadsOf(plan_, plan_.q, query, plan_.dim, plan_.type));
        if (plan_.dout != 0) l1_.Load(dout_, HeadsOf(plan_, plan_.dout, query, plan_.valueDim, plan_.type));
        resident_.EndFill(0);
        resident_.BeginDrain(0);
    }

    struct Piece {
        uint32_t slot;
        L1Matrix matrix;
    };

    // The caller ends the slot's drain.
    __aicore__ inline Piece Fetch(const Matrix& src, uint32_t rows, uint32_t cols) {
        const uint32_t slot = ring_.BeginFill();
        const L1Matrix matrix = pieces_[slot].As(rows, cols);
        l1_.Load(matrix, src);
        ring_.EndFill(slot);
        ring_.BeginDrain(slot);
        return {slot, matrix};
    }

    __aicore__ inline void Score(const Step& step) {
        for (uint32_t row = 0; row < step.rows; row += kTile) {
            const uint32_t rows = Least(kTile, step.rows - row);
            Piece pieces[kRowPieces];
            for (uint32_t i = 0, col = 0; col < plan_.dim; ++i, col += kPieceCols) {
                const uint32_t cols = Least(kPieceCols, plan_.dim - col);
                pieces[i] = Fetch(RowsOf(plan_, step).From(row, col), rows, cols);
                cube_.Multiply(q_.Part(0, col, plan_.heads, cols), pieces[i].matrix.Transposed(),
                               {col == 0, col + cols == plan_.dim});
                if (plan_.dout == 0 || col >= plan_.valueDim) ring_.EndDrain(pieces[i].slot);
            }
            cube_.Store(ScoresOf(plan_, step).From(0, row));
            if (plan_.dout == 0) continue;
            for (uint32_t i = 0, col = 0; col < plan_.valueDim; ++i, col += kPieceCols) {
                const uint32_t cols = Least(kPieceCols, plan_.valueDim - col);
                cube_.Multiply(dout_.Part(0, col, plan_.heads, cols),
                               pieces[i].matrix.Part(0, 0, rows, cols).Transposed(),
                               {col == 0, col + cols == plan_.valueDim});
                ring_.EndDrain(pieces[i].slot);
            }
            cube_.Store(ScoresOf(plan_, step, 1).From(0, row));
        }
    }

    __aicore__ inline void SumRows(const Step& step) {
        const uint32_t width = plan_.backward ? plan_.dim : plan_.valueDim;
        const uint32_t tileCols = plan_.heads <= kTile / 2 ? 2 * kTile : kTile;
        const bool adds = plan_.backward && step.index > 0;
        if (adds) AscendC::PipeBarrier<PIPE_FIX>();
        for (uint32_t col = 0; col < width; col += tileCols) {
            for (uint32_t row = 0; row < step.rows; row += kDepth) {
                const uint32_t slot = ring_.BeginFill();
                const L1Matrix weights = pieces_[slot].As(plan_.heads, kDepth);
                const L1Matrix rows =
                    L1Buffer{weights.offset + weights.stripRows * kDepth}.As(kDepth, Least(tileCols, width - col));
                l1_.Load(weights, WeightsOf(plan_, step).From(0, row));
                l1_.Load(rows, RowsOf(plan_, step).From(row, col));
                ring_.EndFill(slot);
                ring_.BeginDrain(slot);
                cube_.Multiply(weights, rows, {row == 0, row + kDepth == step.rows});
                ring_.EndDrain(slot);
            }
            cube_.Store(SumsOf(plan_, step).From(0, col), adds);
        }
    }

    __aicore__ inline void WriteSlotGradients(const Step& step) {
        Hold(step.query);
        const int64_t firstSlot = (step.query - plan_.lists.firstQuery) * plan_.lists.length + step.first;
        const Matrix slots{At(plan_.slotGradients), RoundUp(plan_.dim, kPitchMultiple), plan_.type};
        // The load has filled dO's last fractal with zeros.
        const uint32_t values = Least(RoundUp(plan_.valueDim, kFractalSide), plan_.dim);
        for (uint32_t row = 0; row < step.listRows; row += kTile) {
            const uint32_t rows = Least(kTile, step.listRows - row);
            const Piece dscores = Fetch(WeightsOf(plan_, step).From(0, row), plan_.heads, rows);
            const Piece probs = values > 0 ? Fetch(WeightsOf(plan_, step, 1).From(0, row), plan_.heads, rows) : Piece{};
            for (uint32_t col = 0, cols; col < plan_.dim; col += cols) {
                const bool isValue = col < values;
                cols = Least(kTile, (isValue ? values : plan_.dim) - col);
                cube_.Multiply(dscores.matrix.Transposed(), q_.Part(0, col, plan_.heads, cols), {true, !isValue});
                if (isValue)
                    cube_.Multiply(probs.matrix.Transposed(), dout_.Part(0, col, plan_.heads, cols), {false, true});
                cube_.Store(slots.From(firstSlot + row, col));
            }
            ring_.EndDrain(dscores.slot);
            if (values > 0) ring_.EndDrain(probs.slot);
        }
    }

    const GatherPlan& plan_;
    L1 l1_;
    TileMultiplier<kTile * kTile> cube_;
    L1Ring<1> resident_;
    L1Ring<kPieces> ring_;
    L1Matrix q_{};
    L1Matrix dout_{};
    L1Buffer pieces_[kPieces];
    int64_t held_ = -1;
};

}  // namespace mindspeed_ops::dsa
