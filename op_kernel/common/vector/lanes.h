// Sharing out work that runs along several independent lanes of one length, such as the tokens of each head.
#pragma once

#include "tile.h"

namespace mindspeed_ops {

// Lays the lanes end to end, and visits the part of each that falls in this core's slice.
class LaneWalk {
public:
    __aicore__ __inline__ LaneWalk(int64_t lanes, int64_t length) : length_(length), left_(CoreSlice(lanes * length)) {}

    __aicore__ __inline__ bool Done() const { return left_.Empty(); }
    __aicore__ __inline__ int64_t Lane() const { return left_.begin / length_; }

    __aicore__ __inline__ Range Slice() const {
        const int64_t start = Lane() * length_;
        return {left_.begin - start, Least(left_.end - start, length_)};
    }

    __aicore__ __inline__ void Advance() { left_.begin = (Lane() + 1) * length_; }

private:
    int64_t length_;
    Range left_;
};

__aicore__ __inline__ int64_t CountStrips(int64_t cols, uint32_t stripCols) {
    return CeilDiv(cols, stripCols);
}

__aicore__ __inline__ Range StripAt(int64_t index, int64_t cols, uint32_t stripCols) {
    return {index * stripCols, Least<int64_t>((index + 1) * stripCols, cols)};
}

}  // namespace mindspeed_ops
