// Buffered streams of tiles: copies run ahead of the maths on the way in, and behind it on the way out.
#pragma once

#include "matrix.h"

namespace mindspeed_ops {

constexpr int32_t kMaxStreamDepth = 2;

// An absent matrix takes no buffer, and Start does nothing for it.
class TileReader {
public:
    __aicore__ __inline__ TileReader(AscendC::TPipe& pipe, const Matrix& source, const TileShape& shape)
        : source_(source), shape_(shape) {
        if (Present()) pipe.InitBuffer(queue_, shape.depth, shape.rows * shape.pitch * source.ElementBytes());
    }

    __aicore__ __inline__ bool Present() const { return source_.Present(); }

    // Begins fetching a rectangle. The caller must take all its tiles, in TileWalk's order.
    __aicore__ __inline__ void Start(const Range& rows, const Range& cols) {
        if (!Present()) return;
        ahead_ = TileWalk(shape_, rows, cols);
        for (uint32_t i = 0; i < shape_.depth; ++i) Fetch();
    }

    __aicore__ __inline__ void Next(const Floats& dst, const Tile& tile) {
        Bytes raw = queue_.DeQue<uint8_t>();
        source_.ToFloats(dst, raw, tile);
        queue_.FreeTensor(raw);
        Fetch();
    }

private:
    __aicore__ __inline__ void Fetch() {
        if (ahead_.Done()) return;
        const Bytes raw = queue_.AllocTensor<uint8_t>();
        source_.CopyIn(raw, ahead_.Current());
        queue_.EnQue(raw);
        ahead_.Advance();
    }

    Matrix source_;
    TileShape shape_;
    TileWalk ahead_;
    AscendC::TQue<AscendC::TPosition::VECIN, kMaxStreamDepth> queue_;
};

// One buffer that the tiles of several matrices pass through in turn, which leaves more room for the maths.
class SharedReader {
public:
    __aicore__ __inline__ SharedReader(AscendC::TPipe& pipe, uint32_t bytes) { pipe.InitBuffer(queue_, 1, bytes); }

    __aicore__ __inline__ void Fetch(const Matrix& source, const Tile& tile) {
        const Bytes raw = queue_.AllocTensor<uint8_t>();
        source.CopyIn(raw, tile);
        queue_.EnQue(raw);
    }

    // Each fetch must be taken before the next.
    __aicore__ __inline__ void Take(const Floats& dst, const Matrix& source, const Tile& tile) {
        Bytes raw = queue_.DeQue<uint8_t>();
        source.ToFloats(dst, raw, tile);
        queue_.FreeTensor(raw);
    }

private:
    AscendC::TQue<AscendC::TPosition::VECIN, 1> queue_;
};

class TileWriter {
public:
    __aicore__ __inline__ TileWriter(AscendC::TPipe& pipe, const Matrix& target, const TileShape& shape)
        : target_(target) {
        if (Present()) pipe.InitBuffer(queue_, shape.depth, shape.rows * shape.pitch * target.ElementBytes());
    }

    __aicore__ __inline__ bool Present() const { return target_.Present(); }

    // With `roundSource`, src is left holding the values as they were stored.
    __aicore__ __inline__ void Put(const Floats& src, const Tile& tile, bool roundSource = false) {
        Bytes raw = queue_.AllocTensor<uint8_t>();
        target_.FromFloats(raw, src, tile);
        if (roundSource && target_.type != kFloat32) target_.ToFloats(src, raw, tile);
        queue_.EnQue(raw);
        raw = queue_.DeQue<uint8_t>();
        target_.CopyOut(raw, tile);
        queue_.FreeTensor(raw);
    }

    // Writes the rows of the tile that lie in `wanted`.
    __aicore__ __inline__ void PutRows(const Floats& src, const Tile& tile, const Range& wanted) {
        const Range rows = tile.Rows().Within(wanted);
        if (!rows.Empty()) Put(src[(rows.begin - tile.row) * tile.pitch], tile.WithRows(rows));
    }

private:
    Matrix target_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> queue_;
};

// One value for each row of a matrix streams as a matrix of one row.
__aicore__ __inline__ TileShape PerRowShape(const TileShape& shape) {
    return {1, shape.rows, RoundUp(shape.rows, kPitchMultiple), 1};
}

__aicore__ __inline__ Tile PerRowTile(const Tile& tile) {
    return {0, tile.row, 1, tile.rows, RoundUp(tile.rows, kPitchMultiple)};
}

}  // namespace mindspeed_ops
