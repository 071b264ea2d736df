// The cube's side of the stages that take every chunk at once. An operand is loaded once, and stays in L1 for all the
// products of its batch. Batches take the halves of L1 in turn, so one loads while the last is multiplied.
#pragma once

#include "../../common/cube/tile_multiplier.h"
#include "task.h"

namespace mindspeed_ops {

class ChunkCube {
    using Event = AscendC::HardEvent;

public:
    __aicore__ inline ChunkCube(AscendC::TPipe& pipe, const DeltaPlan& plan)
        : l1_(pipe, L1::kElements),
          halves_(pipe),
          tiles_(pipe, l1_, plan.type),
          takesBothHalves_(plan.keyDim > kMaxDeltaDim / 2 || plan.valueDim > kMaxDeltaDim / 2) {}

    __aicore__ inline void BeginBatch() {
        half_ = halves_.BeginFill();
        free_ = takesBothHalves_ ? 0 : half_ * L1::kElements / 2;
        if (takesBothHalves_) Order<Event::MTE1_MTE2>();
    }

    __aicore__ inline void EndBatch() { halves_.EndDrain(half_); }

    __aicore__ inline L1Matrix Load(const Matrix& src, uint32_t rows, uint32_t cols) {
        const L1Matrix matrix = Allocate(rows, cols);
        l1_.Load(matrix, src);
        loading_ = true;
        return matrix;
    }

    __aicore__ inline Parts<L1Matrix> Load(const Parts<Matrix>& src, uint32_t rows, uint32_t cols) {
        return {Load(src.high, rows, cols), Load(src.low, rows, cols)};
    }

    // dst = the sum of a b over this call and those of Add before it.
    __aicore__ inline void Multiply(const Matrix& dst, const L1Matrix& a, const L1Matrix& b) {
        Add(a, b, true);
        tiles_.Store(dst);
    }

    __aicore__ inline void Add(const L1Matrix& a, const L1Matrix& b, bool last = false) {
        if (loading_) {
            halves_.EndFill(half_);
            halves_.BeginDrain(half_);
        }
        tiles_.Multiply(a, b, {!summing_, last});
        loading_ = false;
        summing_ = !last;
    }

    // The same sum, rounded, as an operand for the rest of the batch.
    __aicore__ inline L1Matrix Product(const L1Matrix& a, const L1Matrix& b) {
        const L1Matrix product = Allocate(a.rows, b.cols);
        Add(a, b, true);
        tiles_.StoreToL1(product);
        Order<Event::FIX_MTE1>();
        return product;
    }

    __aicore__ inline void Close() {
        halves_.Close();
        tiles_.Close();
    }

private:
    __aicore__ inline L1Matrix Allocate(uint32_t rows, uint32_t cols) {
        const L1Matrix matrix = L1Buffer{free_}.As(rows, cols);
        free_ += matrix.stripRows * RoundUp(cols, kFractalSide);
        return matrix;
    }

    L1 l1_;
    L1Ring<2> halves_;
    TileMultiplier<kDeltaChunk * kMaxDeltaDim> tiles_;
    bool takesBothHalves_;
    uint32_t half_ = 0;
    uint32_t free_ = 0;
    bool loading_ = false;
    bool summing_ = false;
};

}  // namespace mindspeed_ops
