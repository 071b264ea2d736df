// A vector core's way to global memory for tiles of any matrix, in any order. Two buffers or more each way let the
// copies overlap the maths, as far as the scalar unit runs ahead.
#pragma once

#include "matrix.h"

namespace mindspeed_ops {

class TileIo {
public:
    // The most elements of a tile, its junk included.
    static constexpr uint32_t kElements = 4096;

    // The buffers of one direction. Where a tile's maths is shorter than a read's latency, a third one hides that.
    struct Buffers {
        uint32_t count;
        uint32_t floats;
    };

    __aicore__ __inline__ explicit TileIo(AscendC::TPipe& pipe, Buffers in = {2, kElements},
                                          Buffers out = {2, kElements}) {
        pipe.InitBuffer(in_, in.count, in.floats * sizeof(float));
        if (out.count > 0) pipe.InitBuffer(out_, out.count, out.floats * sizeof(float));
    }

    // Walks a matrix in bands of whole rows. A row has at most kNarrowCols elements.
    __aicore__ __inline__ static TileWalk Bands(const Range& rows, uint32_t cols, uint32_t elements = kElements) {
        const uint32_t pitch = RoundUp(cols, kPitchMultiple);
        return TileWalk({Least(elements / pitch, kRepeatFloats), cols, pitch, 1}, rows, {0, cols});
    }

    __aicore__ __inline__ void Read(const Floats& dst, const Matrix& src, const Tile& tile) {
        src.ToFloats(dst, Borrow(src, tile).ReinterpretCast<uint8_t>(), tile);
        Return();
    }

    // A tile of a matrix of floats, left where it arrives, which saves a pass. Return it before the next read.
    __aicore__ __inline__ Floats Borrow(const Matrix& src, const Tile& tile) {
        src.CopyIn(BeginBorrow(), tile);
        return EndBorrow();
    }

    // The same in two steps, between which the caller copies any number of pieces into the buffer.
    __aicore__ __inline__ Bytes BeginBorrow() { return borrowed_ = in_.AllocTensor<uint8_t>(); }

    __aicore__ __inline__ Floats EndBorrow() {
        in_.EnQue(borrowed_);
        borrowed_ = in_.DeQue<uint8_t>();
        return borrowed_.ReinterpretCast<float>();
    }

    __aicore__ __inline__ void Return() { in_.FreeTensor(borrowed_); }

    // An absent matrix reads as zeros.
    __aicore__ __inline__ void ReadOrZero(const Floats& dst, const Matrix& src, const Tile& tile) {
        src.Present() ? Read(dst, src, tile) : AscendC::Duplicate(dst, 0.0f, tile.Count());
    }

    // `rounded`, if given, is left holding the values as they were stored.
    __aicore__ __inline__ void Write(const Matrix& dst, const Floats& src, const Tile& tile,
                                     const Floats* rounded = nullptr) {
        Bytes raw = out_.AllocTensor<uint8_t>();
        dst.FromFloats(raw, src, tile);
        if (rounded != nullptr) dst.ToFloats(*rounded, raw, tile);
        out_.EnQue(raw);
        raw = out_.DeQue<uint8_t>();
        dst.CopyOut(raw, tile);
        out_.FreeTensor(raw);
    }

private:
    AscendC::TQue<AscendC::TPosition::VECIN, 1> in_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> out_;
    Bytes borrowed_;
};

}  // namespace mindspeed_ops
