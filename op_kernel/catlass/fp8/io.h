// Reads pieces of an FP8 matrix as halves, and writes them out again. The A2 has no instruction for FP8.
#pragma once

#include "../../common/fp8_layout.h"
#include "../common/block.h"

namespace mindspeed_ops {

using Halves = AscendC::LocalTensor<half>;

__aicore__ __inline__ Tile Fp8Piece(int64_t rows, int64_t cols) {
    return {0, 0, static_cast<uint32_t>(rows), static_cast<uint32_t>(cols), kFp8Block};
}

// The part of `range` in the block where it begins.
__aicore__ __inline__ Range FirstBlockOf(const Range& range, int64_t block) {
    return {range.begin, Least(range.end, (range.begin / block + 1) * block)};
}

class Fp8Io {
public:
    __aicore__ __inline__ explicit Fp8Io(AscendC::TPipe& pipe) {
        pipe.InitBuffer(out_, 2, kFp8PieceElements * sizeof(half));
        pipe.InitBuffer(in_, 2, kFp8PieceElements);
        keptBits_ = AllocateFloats(pipe, kBlockFloats).ReinterpretCast<uint16_t>();
        AscendC::Duplicate(keptBits_, kAllButTopExponentBit, kBlockBytes / sizeof(uint16_t));
    }

    // Gives the values over kFp8OverHalf, in a buffer that Put takes back. The two NaNs count as 480 and -480.
    __aicore__ __inline__ Bytes Widen(GM_ADDR corner, int64_t pitch, const Tile& piece) {
        Bytes raw = in_.AllocTensor<uint8_t>();
        AscendC::GlobalTensor<uint8_t> source;
        source.SetGlobalBuffer(corner);
        const AscendC::DataCopyExtParams rows(piece.rows, piece.cols, pitch - piece.cols,
                                              (piece.pitch - piece.cols) / kBlockBytes, 0);
        const AscendC::DataCopyExtParams whole(1, piece.Count(), 0, 0, 0);
        const bool isDense = pitch == piece.pitch && piece.cols == piece.pitch;
        AscendC::DataCopyPad(raw, source, isDense ? whole : rows, AscendC::DataCopyPadExtParams<uint8_t>());
        in_.EnQue(raw);
        raw = in_.DeQue<uint8_t>();

        const Bytes wide = out_.AllocTensor<uint8_t>();
        const Halves halves = wide.ReinterpretCast<half>();
        const AscendC::LocalTensor<uint16_t> bits = wide.ReinterpretCast<uint16_t>();
        AscendC::Cast(halves, raw.ReinterpretCast<int8_t>(), AscendC::RoundMode::CAST_NONE, piece.Count());
        in_.FreeTensor(raw);
        // Near 1536 a half counts in ones, so its low nine bits become the byte with its sign twice.
        AscendC::Adds(halves, halves, half(1536.0f), piece.Count());
        AscendC::ShiftLeft(bits, bits, uint16_t{7}, piece.Count());
        AscendC::And(bits, bits, keptBits_, uint64_t{kFp8Block}, piece.rows,
                     AscendC::BinaryRepeatParams(1, 1, 0, 8, 8, 0));
        return wide;
    }

    __aicore__ __inline__ void Put(const Matrix& dst, Bytes raw, const Tile& tile) {
        out_.EnQue(raw);
        raw = out_.DeQue<uint8_t>();
        dst.CopyOut(raw, tile);
        out_.FreeTensor(raw);
    }

    // These three lend the buffers to a GEMM's epilogue, and do as TileIo's.
    __aicore__ __inline__ void Read(const Floats& dst, const Matrix& src, const Tile& tile) {
        Bytes raw = in_.AllocTensor<uint8_t>();
        src.CopyIn(raw, tile);
        in_.EnQue(raw);
        raw = in_.DeQue<uint8_t>();
        src.ToFloats(dst, raw, tile);
        in_.FreeTensor(raw);
    }

    __aicore__ __inline__ void ReadOrZero(const Floats& dst, const Matrix& src, const Tile& tile) {
        src.Present() ? Read(dst, src, tile) : AscendC::Duplicate(dst, 0.0f, tile.Count());
    }

    __aicore__ __inline__ void Write(const Matrix& dst, const Floats& src, const Tile& tile) {
        const Bytes raw = out_.AllocTensor<uint8_t>();
        dst.FromFloats(raw, src, tile);
        Put(dst, raw, tile);
    }

private:
    static constexpr uint16_t kAllButTopExponentBit = 0xBFFF;

    AscendC::TQue<AscendC::TPosition::VECIN, 1> in_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> out_;
    AscendC::LocalTensor<uint16_t> keptBits_;
};

}  // namespace mindspeed_ops
