// Cutting a row-major matrix into slices for cores and tiles for the unified buffer.
#pragma once

#include "../layout.h"
#include "kernel_operator.h"

namespace mindspeed_ops {

using Floats = AscendC::LocalTensor<float>;

template <typename T>
__aicore__ __inline__ T Least(T a, T b) {
    return a < b ? a : b;
}

template <typename T>
__aicore__ __inline__ T Greatest(T a, T b) {
    return a < b ? b : a;
}

__aicore__ __inline__ int64_t CeilDiv(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

__aicore__ __inline__ uint32_t RoundUp(uint32_t value, uint32_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

struct Range {
    int64_t begin;
    int64_t end;

    __aicore__ __inline__ int64_t Size() const { return end - begin; }
    __aicore__ __inline__ bool Empty() const { return end <= begin; }

    __aicore__ __inline__ Range Within(const Range& other) const {
        return {Greatest(begin, other.begin), Least(end, other.end)};
    }
};

// Part `index` of [0, total) in `parts` parts whose sizes differ by at most one.
__aicore__ __inline__ Range EvenSlice(int64_t total, int64_t index, int64_t parts) {
    return {total * index / parts, total * (index + 1) / parts};
}

__aicore__ __inline__ Range CoreSlice(int64_t total) {
    return EvenSlice(total, AscendC::GetBlockIdx(), AscendC::GetBlockNum());
}

// A rectangle of a matrix. In the unified buffer its rows lie `pitch` elements apart, with junk between them.
struct Tile {
    int64_t row;
    int64_t col;
    uint32_t rows;
    uint32_t cols;
    uint32_t pitch;

    // The length of an elementwise instruction over the tile, junk included.
    __aicore__ __inline__ int32_t Count() const { return static_cast<int32_t>(rows * pitch); }
    __aicore__ __inline__ Range Rows() const { return {row, row + rows}; }

    __aicore__ __inline__ Tile WithRows(const Range& range) const {
        return {range.begin, col, static_cast<uint32_t>(range.Size()), cols, pitch};
    }
};

// Visits the tiles of a rectangle, along each band of rows and then down.
class TileWalk {
public:
    __aicore__ __inline__ TileWalk() {}

    __aicore__ __inline__ TileWalk(const TileShape& shape, const Range& rows, const Range& cols)
        : shape_(shape), rows_(rows), cols_(cols), col_(cols.begin) {}

    __aicore__ __inline__ bool Done() const { return rows_.Empty() || cols_.Empty(); }

    __aicore__ __inline__ Tile Current() const {
        return {rows_.begin, col_, static_cast<uint32_t>(Least<int64_t>(shape_.rows, rows_.Size())),
                static_cast<uint32_t>(Least<int64_t>(shape_.cols, cols_.end - col_)), shape_.pitch};
    }

    __aicore__ __inline__ void Advance() {
        col_ += shape_.cols;
        if (col_ < cols_.end) return;
        col_ = cols_.begin;
        rows_.begin += shape_.rows;
    }

private:
    TileShape shape_{};
    Range rows_{};
    Range cols_{};
    int64_t col_ = 0;
};

// DataCopy would also compile in its route to L1, which takes room in the instruction cache. An integer sum keeps all
// bits.
__aicore__ __inline__ void CopyFloats(const Floats& dst, const Floats& src, int32_t count) {
    AscendC::Adds(dst.ReinterpretCast<int32_t>(), src.ReinterpretCast<int32_t>(), 0, count);
}

__aicore__ __inline__ Floats AllocateFloats(AscendC::TPipe& pipe, uint32_t count) {
    AscendC::TBuf<AscendC::TPosition::VECCALC> buffer;
    pipe.InitBuffer(buffer, RoundUp(count, kPitchMultiple) * sizeof(float));
    return buffer.Get<float>();
}

// Tiles that are allocated one after the other start in opposite halves of the bank groups.
__aicore__ __inline__ Floats AllocateTile(AscendC::TPipe& pipe, const TileShape& shape) {
    return AllocateFloats(pipe, shape.rows * shape.pitch + kBankSkewFloats);
}

}  // namespace mindspeed_ops
