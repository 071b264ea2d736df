// What the cross entropy's kernels share: the labels, and the values that they keep for each row.
#pragma once

#include "../common/vector/id_list.h"
#include "../common/vector/reduce.h"
#include "../common/vector/stream.h"
#include "tiling.h"

namespace mindspeed_ops {

// No maximum is taken lower than this, so that logits of nothing but -inf sum to zero and not to NaN.
constexpr float kLowestLogit = -3.40282347e38f;

__aicore__ __inline__ float ReadScalar(GM_ADDR data) {
    AscendC::GlobalTensor<float> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(data));
    return tensor.GetValue(0);
}

// Labels may hold anything. A row counts only if its label is a class, and is not ignore_index.
class Labels {
public:
    __aicore__ __inline__ Labels(GM_ADDR data, const CrossEntropyTiling& plan)
        : list_{data, plan.labelBytes}, plan_(plan) {}

    __aicore__ __inline__ bool Counts(int64_t row) const {
        const int64_t label = list_.At(row);
        return label != plan_.ignoreIndex && label >= 0 && label < plan_.allClasses;
    }

    // The rows from the first on that all count, or that all do not.
    __aicore__ __inline__ Range Run(const Range& rows) const {
        const bool counts = Counts(rows.begin);
        int64_t end = rows.begin + 1;
        while (end < rows.end && Counts(end) == counts) ++end;
        return {rows.begin, end};
    }

    // Where the label of one of the tile's rows lies in the tile, or -1 if another tile has it.
    __aicore__ __inline__ int32_t PlaceIn(const Tile& tile, uint32_t row) const {
        const int64_t col = list_.At(tile.row + row) - plan_.firstClass - tile.col;
        return col >= 0 && col < tile.cols ? static_cast<int32_t>(row * tile.pitch + col) : -1;
    }

private:
    IdList list_;
    const CrossEntropyTiling& plan_;
};

// Visits a core's rows a batch at a time, as columns of a matrix that has `values` rows.
__aicore__ __inline__ TileWalk Batches(int64_t rows, uint32_t values) {
    return TileWalk({values, kBatchRows, kBatchRows, 1}, {0, values}, CoreSlice(rows));
}

__aicore__ __inline__ Range RowsOf(const Tile& batch) {
    return {batch.col, batch.col + batch.cols};
}

__aicore__ __inline__ void PutZeros(TileWriter& out, const Floats& zeros, TileWalk walk) {
    AscendC::Duplicate(zeros, 0.0f, walk.Current().Count());
    for (; !walk.Done(); walk.Advance()) out.Put(zeros, walk.Current());
}

}  // namespace mindspeed_ops
