// Products of matrices in global memory, of any size: the block loop.
//
// A product goes through the core in steps of k. A step is copied to L1 while the one before it is multiplied, even if
// that belongs to another product. A part of b that is still in L1 from two steps before is not copied again, so
// between two calls of Flush no factor may change.
#pragma once

#include "cross_core.h"
#include "tile_multiplier.h"

namespace mindspeed_ops {

// A 16-bit matrix in global memory, read where it lies.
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

// As for TileMultiplier::Store.
struct Destination {
    Matrix matrix;
    bool add = false;
    // If the matrix is a slot of a ring, it is filled for the vector cores.
    CrossCoreRing* ring = nullptr;
};

// Results have tiles of up to kRows by kCols, and L1 takes kDepth of k at a time.
template <uint32_t kRows, uint32_t kCols, uint32_t kDepth>
class BlockMultiplier {
    static constexpr uint32_t kL1Elements = 2 * (kRows + kCols) * kDepth;
    static_assert(kL1Elements <= L1::kElements, "two steps must fit L1");

public:
    __aicore__ inline BlockMultiplier(AscendC::TPipe& pipe, FloatType type)
        : l1_(pipe, kL1Elements), stages_(pipe), tiles_(pipe, l1_, type) {
        for (uint32_t i = 0; i < 2; ++i) {
            a_[i] = l1_.Allocate(kRows, kDepth);
            b_[i] = l1_.Allocate(kDepth, kCols);
        }
    }

    // result [m, n] = the sum of the terms, each with k above zero. Its end is held back until the next call or Flush.
    template <uint32_t count>
    __aicore__ inline void Multiply(const Destination& result, int64_t m, int64_t n, const Term (&terms)[count]) {
        for (int64_t row = 0; row < m; row += kRows) {
            for (int64_t col = 0; col < n; col += kCols) {
                Step step{};
                step.result = result;
                step.result.matrix = result.matrix.From(row, col);
                step.m = static_cast<uint32_t>(Least<int64_t>(kRows, m - row));
                step.n = static_cast<uint32_t>(Least<int64_t>(kCols, n - col));
                for (uint32_t i = 0; i < count; ++i) {
                    for (int64_t done = 0; done < terms[i].k; done += kDepth) {
                        step.a = terms[i].a.From(row, done);
                        step.b = terms[i].b.From(done, col);
                        step.k = static_cast<uint32_t>(Least<int64_t>(kDepth, terms[i].k - done));
                        step.place.first = i == 0 && done == 0;
                        step.place.last = i == count - 1 && done + kDepth >= terms[i].k;
                        Push(step);
                    }
                }
            }
        }
    }

    __aicore__ inline void Multiply(const Destination& result, int64_t m, int64_t n, const Term& term) {
        const Term terms[] = {term};
        Multiply(result, m, n, terms);
    }

    __aicore__ inline void Flush() {
        if (held_.k > 0) Compute(held_);
        held_.k = before_.k = 0;
    }

    __aicore__ inline void Close() {
        Flush();
        stages_.Close();
        tiles_.Close();
    }

private:
    struct Step {
        Factor a;
        Factor b;
        Destination result;
        uint32_t m;
        uint32_t n;
        uint32_t k;
        uint32_t stage;
        TermPlace place;

        __aicore__ inline bool SharesB(const Step& other) const {
            return k == other.k && n == other.n && b.data == other.b.data && b.pitch == other.b.pitch &&
                   b.transposed == other.b.transposed;
        }
    };

    __aicore__ inline static L1Matrix Place(L1Buffer buffer, const Factor& factor, uint32_t rows, uint32_t cols) {
        return factor.transposed ? buffer.As(cols, rows).Transposed() : buffer.As(rows, cols);
    }

    __aicore__ inline L1Matrix A(const Step& step) const { return Place(a_[step.stage], step.a, step.m, step.k); }
    __aicore__ inline L1Matrix B(const Step& step) const { return Place(b_[step.stage], step.b, step.k, step.n); }

    __aicore__ inline void Push(Step step) {
        step.stage = stages_.BeginFill();
        l1_.Load(A(step), {step.a.data, step.a.pitch, kFloat16});
        if (!step.SharesB(before_)) l1_.Load(B(step), {step.b.data, step.b.pitch, kFloat16});
        stages_.EndFill(step.stage);
        if (held_.k > 0) Compute(held_);
        before_ = held_;
        held_ = step;
    }

    __aicore__ inline void Compute(const Step& step) {
        stages_.BeginDrain(step.stage);
        tiles_.Multiply(A(step), B(step), step.place);
        stages_.EndDrain(step.stage);
        if (!step.place.last) return;
        const Destination& result = step.result;
        if (result.ring) result.ring->BeginFill();
        tiles_.Store(result.matrix, result.add);
        if (result.ring) result.ring->EndFill();
    }

    L1 l1_;
    L1Ring<2> stages_;
    TileMultiplier<kRows * kCols> tiles_;
    L1Buffer a_[2];
    L1Buffer b_[2];
    Step held_{};
    // The last to use the stage that is filled next.
    Step before_{};
};

}  // namespace mindspeed_ops
