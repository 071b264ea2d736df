// Products of matrices in global memory, of any size: the block loop.
//
// A product goes through the core in steps of k. A step is copied to L1 while those before it are multiplied, even if
// they belong to another product. A part of a factor that is still in L1 is not copied again, so between two calls of
// Forget or Flush no factor may change.
#pragma once

#include "cross_core.h"
#include "tile_multiplier.h"

namespace mindspeed_ops {

// A 16-bit matrix in global memory, read without a copy.
struct Factor {
    GM_ADDR data;
    int64_t pitch;
    bool transposed;

    __aicore__ inline Factor From(int64_t row, int64_t col) const {
        return {data + 2 * (transposed ? col * pitch + row : row * pitch + col), pitch, transposed};
    }
};

__aicore__ inline Factor Plain(const Matrix& matrix) {
    return {matrix.data, matrix.width, false};
}

__aicore__ inline Factor Transposed(const Matrix& matrix) {
    return {matrix.data, matrix.width, true};
}

// a [m, k] times b [k, n].
struct Term {
    Factor a;
    Factor b;
    int64_t k;
};

// A destination obeys the rules of TileMultiplier::Store.
struct Destination {
    Matrix matrix;
    bool add = false;
    // If the matrix is a slot of a ring, it is filled for the vector cores.
    CrossCoreRing* ring = nullptr;
};

// Results have tiles of up to kRows by kCols, and L1 takes kDepth of k at a time. It holds two steps of the factor that
// is kCols wide, and kStages of the other.
template <uint32_t kRows, uint32_t kCols, uint32_t kDepth, uint32_t kStages = 2>
class BlockMultiplier {
    static constexpr uint32_t kL1Elements = (kStages * kRows + 2 * kCols) * kDepth;
    static_assert(kL1Elements <= L1::kElements, "the steps must fit L1");

public:
    // With a larger `narrowSide`, a tile of no more elements may be squarer, and L1 holds fewer steps of that factor.
    __aicore__ inline BlockMultiplier(AscendC::TPipe& pipe, FloatType type, uint32_t narrowSide = kRows)
        : l1_(pipe, kL1Elements),
          stages_(pipe),
          tiles_(pipe, l1_, type),
          narrowSide_(narrowSide),
          narrowSlots_(kStages * kRows / narrowSide) {
        for (uint32_t i = 0; i < narrowSlots_; ++i) slots_[i].buffer = l1_.Allocate(narrowSide, kDepth);
        for (uint32_t i = kStages; i < kSlots; ++i) slots_[i].buffer = l1_.Allocate(kCols, kDepth);
    }

    // result [m, n] = the sum of the terms, each with k above zero. Its end is held back until later calls or Flush.
    template <uint32_t count>
    __aicore__ inline void Multiply(const Destination& result, int64_t m, int64_t n, const Term (&terms)[count]) {
        for (int64_t row = 0; row < m; row += kRows) {
            for (int64_t col = 0; col < n; col += kCols) {
                const Destination tile{result.matrix.From(row, col), result.add, result.ring};
                for (uint32_t i = 0; i < count; ++i) {
                    AddTerm(tile, static_cast<uint32_t>(Least<int64_t>(kRows, m - row)),
                            static_cast<uint32_t>(Least<int64_t>(kCols, n - col)),
                            {terms[i].a.From(row, 0), terms[i].b.From(0, col), terms[i].k}, {i == 0, i == count - 1});
                }
            }
        }
    }

    __aicore__ inline void Multiply(const Destination& result, int64_t m, int64_t n, const Term& term) {
        const Term terms[] = {term};
        Multiply(result, m, n, terms);
    }

    // One term of one tile, which may also be kCols by kRows.
    __aicore__ inline void AddTerm(const Destination& result, uint32_t m, uint32_t n, const Term& term,
                                   TermPlace place) {
        for (int64_t done = 0; done < term.k; done += kDepth) {
            const uint32_t k = static_cast<uint32_t>(Least<int64_t>(kDepth, term.k - done));
            Step& step = steps_[pushed_ % kStages];
            step.result = result;
            step.place = {place.first && done == 0, place.last && done + k == term.k};
            const bool tall = m > narrowSide_;
            step.a = Fetch(term.a.From(0, done), m, k, tall);
            step.b = Fetch(term.b.From(done, 0), k, n, !tall);
            AwaitDrained(pushed_ - kStages);
            stages_.EndFill(pushed_++ % kStages);
            ComputeThrough(pushed_ - kStages);
        }
    }

    // Later terms copy their factors anew.
    __aicore__ inline void Forget() {
        for (Slot& slot : slots_) slot.source = nullptr;
    }

    __aicore__ inline void Flush() {
        ComputeThrough(pushed_ - 1);
        Forget();
    }

    __aicore__ inline void Close() {
        Flush();
        for (; claimed_ > pushed_; --claimed_) stages_.EndDrain((claimed_ - 1) % kStages);
        stages_.Close();
        tiles_.Close();
    }

private:
    static constexpr uint32_t kSlots = kStages + 2;

    struct Step {
        L1Matrix a;
        L1Matrix b;
        Destination result;
        TermPlace place;
    };

    // Room in L1 for one step of a factor, and the part of global memory that it holds.
    struct Slot {
        L1Buffer buffer;
        GM_ADDR source = nullptr;
        int64_t pitch = 0;
        uint32_t rows = 0;
        uint32_t cols = 0;
        int64_t lastStep = -1;
    };

    // Finds the factor's corner in L1, or copies it over the oldest one of its width.
    __aicore__ inline L1Matrix Fetch(const Factor& factor, uint32_t height, uint32_t width, bool wide) {
        const uint32_t rows = factor.transposed ? width : height, cols = factor.transposed ? height : width;
        Slot* const pool = wide ? slots_ + kStages : slots_;
        const uint32_t count = wide ? 2 : narrowSlots_;
        Slot* slot = pool;
        while (slot < pool + count && !(slot->source == factor.data && slot->pitch == factor.pitch &&
                                        slot->rows == rows && slot->cols == cols))
            ++slot;
        if (slot == pool + count) {
            slot = pool + loads_[wide]++ % count;
            AwaitDrained(slot->lastStep);
            *slot = {slot->buffer, factor.data, factor.pitch, rows, cols};
            l1_.Load(slot->buffer.As(rows, cols), {factor.data, factor.pitch, kFloat16});
        }
        slot->lastStep = pushed_;
        const L1Matrix stored = slot->buffer.As(rows, cols);
        return factor.transposed ? stored.Transposed() : stored;
    }

    // Holds later copies until this step has left L1. The stage of the step kStages after it is free just then.
    __aicore__ inline void AwaitDrained(int64_t step) {
        ComputeThrough(step);
        for (; claimed_ <= step + kStages; ++claimed_) stages_.BeginFill();
    }

    __aicore__ inline void ComputeThrough(int64_t last) {
        for (; computed_ <= last; ++computed_) {
            const uint32_t stage = computed_ % kStages;
            const Step& step = steps_[stage];
            stages_.BeginDrain(stage);
            tiles_.Multiply(step.a, step.b, step.place);
            stages_.EndDrain(stage);
            if (!step.place.last) continue;
            if (step.result.ring) step.result.ring->BeginFill();
            tiles_.Store(step.result.matrix, step.result.add);
            if (step.result.ring) step.result.ring->EndFill();
        }
    }

    L1 l1_;
    L1Ring<kStages> stages_;
    TileMultiplier<kRows * kCols> tiles_;
    uint32_t narrowSide_;
    uint32_t narrowSlots_;
    Slot slots_[kSlots];
    // These count the loads into the narrow slots and into the wide ones.
    uint32_t loads_[2] = {};
    Step steps_[kStages];
    // Counts of steps: those whose stage is ours, those copied, and those multiplied.
    int64_t claimed_ = 0;
    int64_t pushed_ = 0;
    int64_t computed_ = 0;
};

}  // namespace mindspeed_ops
