// Arithmetic on one token's streams, in tiles of [streams, a strip of the hidden size].
#pragma once

#include "../common/vector/broadcast.h"
#include "../common/vector/stream.h"
#include "tiling.h"

namespace mindspeed_ops {

// The same strip of a tensor that has one row for each token.
__aicore__ __inline__ TileShape OneRow(const TileShape& shape, uint32_t depth) {
    return {1, shape.cols, shape.pitch, depth};
}

__aicore__ __inline__ Tile RowOf(const Tile& tile, int64_t row) {
    return tile.WithRows({row, row + 1});
}

__aicore__ __inline__ Range StreamRows(const Range& tokens, uint32_t streams) {
    return {tokens.begin * streams, tokens.end * streams};
}

// The scalar unit reads a token's few weights without a copy.
__aicore__ __inline__ void ReadWeights(float* weights, GM_ADDR all, int64_t token, uint32_t count) {
    AscendC::GlobalTensor<float> source;
    source.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(all));
    for (uint32_t i = 0; i < count; ++i) weights[i] = source.GetValue(token * count + i);
}

// sum = the sum over i of weights[i * step] * streams[i]. With `add`, on top of what it holds.
__aicore__ __inline__ void WeightedSum(const Floats& sum, const Floats& streams, const Tile& tile, const float* weights,
                                       uint32_t step = 1, bool add = false) {
    const int32_t cols = static_cast<int32_t>(tile.cols);
    if (!add) AscendC::Muls(sum, streams, weights[0], cols);
    for (uint32_t i = !add; i < tile.rows; ++i) AscendC::Axpy(sum, streams[i * tile.pitch], weights[i * step], cols);
}

// Adds a . b to a sum that is still spread over the lanes of one repeat. scratch may be a or b.
__aicore__ __inline__ void AccumulateDot(const Floats& lanes, const Floats& a, const Floats& b, const Floats& scratch,
                                         uint32_t cols) {
    const uint32_t whole = cols / kRepeatFloats;
    const AscendC::BinaryRepeatParams ontoFirst(1, 1, 1, 0, 8, 0);
    AscendC::Mul(scratch, a, b, static_cast<int32_t>(cols));
    Repeat<Arithmetic::kAdd>(lanes, scratch, lanes, kRepeatFloats, whole, ontoFirst);
    if (cols % kRepeatFloats == 0) return;
    Repeat<Arithmetic::kAdd>(lanes, scratch[whole * kRepeatFloats], lanes, cols % kRepeatFloats, 1, ontoFirst);
}

// sums[i] = the sum of the first `lanes` of repeat i.
__aicore__ __inline__ void SumLanes(const Floats& sums, const Floats& repeats, uint32_t count,
                                    uint32_t lanes = kRepeatFloats) {
    AscendC::WholeReduceSum(sums, repeats, static_cast<int32_t>(lanes), static_cast<int32_t>(count), 1, 1, 8);
}

}  // namespace mindspeed_ops
