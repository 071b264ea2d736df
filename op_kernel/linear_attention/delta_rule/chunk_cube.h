// The cube's side of the stages that take every chunk at once. An operand is loaded once, and stays in L1 for all the
// products of its batch.
//
// Batches take the parts of L1 in turn, so the next ones load while one is multiplied. The scalar unit runs only a few
// products ahead, so the code of a batch runs twice: early for its loads, and later for its products.
#pragma once

#include "../../common/cube/tile_multiplier.h"
#include "task.h"

namespace mindspeed_ops {

class ChunkCube {
public:
    enum Pass : uint32_t { kLoads, kProducts };

    __aicore__ inline ChunkCube(AscendC::TPipe& pipe, const DeltaPlan& plan)
        : l1_(pipe, L1::kElements),
          guards_{Guard(pipe), Guard(pipe), Guard(pipe), Guard(pipe)},
          tiles_(pipe, l1_, plan.type),
          parts_(Least(L1::kElements / MostElements(plan), kMostParts)) {}

    // The loads may be this many batches ahead of the products.
    __aicore__ inline uint32_t Depth() const { return parts_; }

    __aicore__ inline void BeginBatch(Pass pass) {
        pass_ = pass;
        free_ = next_[pass] * (L1::kElements / parts_ / kFractalElements * kFractalElements);
        pass == kLoads ? void(guards_[next_[pass]].BeginFill()) : guards_[next_[pass]].BeginDrain(0);
    }

    __aicore__ inline void EndBatch() {
        pass_ == kLoads ? guards_[next_[pass_]].EndFill(0) : guards_[next_[pass_]].EndDrain(0);
        next_[pass_] = (next_[pass_] + 1) % parts_;
    }

    __aicore__ inline L1Matrix Load(const Matrix& src, uint32_t rows, uint32_t cols) {
        const L1Matrix matrix = Allocate(rows, cols);
        if (pass_ == kLoads) l1_.Load(matrix, src);
        return matrix;
    }

    __aicore__ inline Parts<L1Matrix> Load(const Parts<Matrix>& src, uint32_t rows, uint32_t cols) {
        return {Load(src.high, rows, cols), Load(src.low, rows, cols)};
    }

    // Adds a b to the sum, which the next store ends.
    __aicore__ inline void Add(const L1Matrix& a, const L1Matrix& b) {
        if (pass_ == kLoads) return;
        tiles_.Multiply(a, b, {!summing_, false});
        summing_ = true;
    }

    // The same, but for the product of the two low parts.
    __aicore__ inline void Add(const Parts<L1Matrix>& a, const Parts<L1Matrix>& b) {
        Add(a.high, b.high);
        Add(a.high, b.low);
        Add(a.low, b.high);
    }

    __aicore__ inline void Store(const Matrix& dst) {
        if (EndSum()) tiles_.Store(dst);
    }

    __aicore__ inline void Multiply(const Matrix& dst, const L1Matrix& a, const L1Matrix& b) {
        Add(a, b);
        Store(dst);
    }

    // The same for the sum's diagonal blocks alone. See TileMultiplier::StoreDiagonal.
    __aicore__ inline void MultiplyDiagonal(const Matrix& dst, const L1Matrix& a, const L1Matrix& b) {
        Add(a, b);
        if (EndSum()) tiles_.StoreDiagonal(dst);
    }

    // The same, rounded, as an operand for the rest of the batch, and in `also`.
    __aicore__ inline L1Matrix Product(const L1Matrix& a, const L1Matrix& b, const Matrix& also) {
        const L1Matrix product = Allocate(a.rows, b.cols);
        Add(a, b);
        if (EndSum()) StoreToL1(product, also);
        return product;
    }

    // Rounds the sum into two parts in L1, which may replace its factors, and into `also` if that is present. Once the
    // high part is rounded, one more term takes it from the sum, which leaves the low part.
    __aicore__ inline void StoreInParts(const Parts<L1Matrix>& dst, const L1Matrix& minusIdentity,
                                        const Parts<Matrix>& also) {
        if (pass_ == kLoads) return;
        StoreToL1(dst.high, also.high, true);
        Add(minusIdentity.Part(0, 0, dst.high.rows, dst.high.rows), dst.high);
        if (EndSum()) StoreToL1(dst.low, also.low);
    }

    __aicore__ inline void SetType(FloatType type) { tiles_.SetType(type); }

    __aicore__ inline void Close() {
        for (Guard& guard : guards_) guard.Close();
        tiles_.Close();
    }

private:
    using Guard = L1Ring<1>;
    static constexpr uint32_t kMostParts = 4;
    static constexpr uint32_t kFractalElements = kFractalSide * kFractalSide;

    // A batch has two states and three matrices of values, or at most seven squares and four matrices of tokens.
    __aicore__ inline static uint32_t MostElements(const DeltaPlan& plan) {
        return Greatest((2 * plan.keyDim + 3 * kDeltaChunk) * plan.valueDim,
                        (7 * kDeltaChunk + 4 * Greatest(plan.keyDim, plan.valueDim)) * kDeltaChunk);
    }

    __aicore__ inline L1Matrix Allocate(uint32_t rows, uint32_t cols) {
        const L1Matrix matrix = L1Buffer{free_}.As(rows, cols);
        free_ += matrix.stripRows * RoundUp(cols, kFractalSide);
        return matrix;
    }

    __aicore__ inline void StoreToL1(const L1Matrix& dst, const Matrix& also, bool goesOn = false) {
        tiles_.StoreToL1(dst, also, goesOn);
        tiles_.AwaitL1();
    }

    // This tells whether there is a sum to store.
    __aicore__ inline bool EndSum() {
        summing_ = false;
        return pass_ == kProducts;
    }

    L1 l1_;
    Guard guards_[kMostParts];
    TileMultiplier<kDeltaChunk * kMaxDeltaDim> tiles_;
    uint32_t parts_;
    Pass pass_ = kLoads;
    // For each pass, this is the part of its next batch.
    uint32_t next_[2] = {};
    uint32_t free_ = 0;
    bool summing_ = false;
};

}  // namespace mindspeed_ops
