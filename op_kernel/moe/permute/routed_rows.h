// What the unpermute's forward and backward share: a stream of the permuted rows in the order of their slots.
#pragma once

#include "../../common/vector/id_list.h"
#include "../../common/vector/lanes.h"
#include "../experts/routes.h"
#include "tiling.h"

namespace mindspeed_ops {

__aicore__ __inline__ TileShape RowShapeOf(const UnpermuteTiling& plan) {
    return {1, plan.tile.cols, plan.tile.pitch, kMaxStreamDepth};
}

__aicore__ __inline__ Tile RowTile(const UnpermuteTiling& plan, int64_t row, const Range& cols) {
    return {row, cols.begin, 1, static_cast<uint32_t>(cols.Size()), plan.tile.pitch};
}

// dst = row op the value in `block`, in one instruction. It covers whole repeats, for which AllocateTile leaves room.
template <Arithmetic op>
__aicore__ __inline__ void AlongRow(const Floats& dst, const Floats& row, const Floats& block, const Range& cols) {
    const uint32_t repeats = RoundUp(cols.Size(), kRepeatFloats) / kRepeatFloats;
    Repeat<op>(dst, row, block, kRepeatFloats, repeats, AscendC::BinaryRepeatParams(1, 1, 0, 8, 8, 0));
}

// The scalar unit reads the slots' rows from global memory: reading the unified buffer would wait for the vector unit.
class RoutedRows {
public:
    // With the type kAbsent it only tells the rows.
    __aicore__ __inline__ RoutedRows(AscendC::TPipe& pipe, const UnpermuteTiling& plan, GM_ADDR permuted,
                                     FloatType type, GM_ADDR rows)
        : plan_(plan),
          permuted_{permuted, plan.cols, type},
          rows_{rows, plan.idBytes},
          rowBytes_(plan.tile.pitch * permuted_.ElementBytes()) {
        if (permuted_.Present()) pipe.InitBuffer(queue_, plan.tile.depth, plan.tile.rows * rowBytes_);
    }

    // The caller must take all these slots, in order.
    __aicore__ __inline__ void Start(const Range& slots, const Range& cols) {
        left_ = unfetched_ = slots;
        cols_ = cols;
        taken_ = 0;
        for (uint32_t i = 0; i < plan_.tile.depth && permuted_.Present(); ++i) Fetch();
    }

    // Returns the next slot's row, and leaves its values in dst. If the matrix has no such row, returns -1.
    __aicore__ __inline__ int64_t Next(const Floats& dst) {
        const int64_t row = rows_.Below(plan_.rows, left_.begin++);
        if (!permuted_.Present()) return row;
        if (taken_ == 0) raw_ = queue_.DeQue<uint8_t>();
        if (row >= 0) permuted_.ToFloats(dst, raw_[taken_ * rowBytes_], RowTile(plan_, row, cols_));
        if (++taken_ == plan_.tile.rows || left_.Empty()) {
            taken_ = 0;
            queue_.FreeTensor(raw_);
            Fetch();
        }
        return row;
    }

private:
    __aicore__ __inline__ void Fetch() {
        if (unfetched_.Empty()) return;
        const Bytes raw = queue_.AllocTensor<uint8_t>();
        for (uint32_t i = 0; i < plan_.tile.rows && !unfetched_.Empty(); ++i) {
            const int64_t row = rows_.Below(plan_.rows, unfetched_.begin++);
            if (row >= 0) permuted_.CopyIn(raw[i * rowBytes_], RowTile(plan_, row, cols_));
        }
        queue_.EnQue(raw);
    }

    const UnpermuteTiling& plan_;
    const Matrix permuted_;
    const IdList rows_;
    const uint32_t rowBytes_;
    Range left_{}, unfetched_{}, cols_{};
    // The tile that is being taken, and how many of its rows have been.
    Bytes raw_;
    uint32_t taken_ = 0;
    AscendC::TQue<AscendC::TPosition::VECIN, kMaxStreamDepth> queue_;
};

}  // namespace mindspeed_ops
